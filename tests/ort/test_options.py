import onnxruntime
import pytest

from calrt_async import InputError, UnsupportedError, ort
from tests.support.both_engines import (
    PAIR,
    X,
    assert_same,
    assert_same_handler_catches,
    assert_same_result,
)

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_every_member_is_there_with_its_default(name):
    ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
    for member in dir(theirs):
        if not member.startswith("_"):
            expected, found = getattr(theirs, member), getattr(ours, member)
            assert callable(found) or found == getattr(expected, "value", expected), member
    with pytest.raises(AttributeError):
        ours.misspelt = 1


@pytest.mark.parametrize(
    "name",
    [
        "ExecutionMode",
        "ExecutionOrder",
        "GraphOptimizationLevel",
        "OrtExecutionProviderDevicePolicy",
    ],
)
def test_enums(name):
    assert_same_result(lambda e: {k: int(v) for k, v in getattr(e, name).__members__.items()})


def test_a_session_keeps_the_options_that_it_was_made_with():
    def call(engine):
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = engine.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = engine.InferenceSession(PAIR, options)
        options.intra_op_num_threads = 5
        options.add_session_config_entry("session.intra_op.allow_spinning", "1")
        kept = session.get_session_options()
        entry = kept.get_session_config_entry("session.intra_op.allow_spinning")
        return kept.intra_op_num_threads, entry, session.run(None, {"x": X})

    assert_same_result(call)
    assert_same_handler_catches(lambda e: e.SessionOptions().get_session_config_entry("unset"))
    assert_same_handler_catches(lambda e: e.RunOptions().get_run_config_entry("unset"))


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda x: setattr(x, "optimized_model_filepath", "out.onnx"), "optimized_model_filepath"),
        (lambda x: setattr(x, "enable_profiling", True), "calrt profile"),
        (lambda x: x.add_session_config_entry("ep.context_enable", "1"), "ep.context_enable"),
        (lambda x: x.register_custom_ops_library("ops.so"), "ops.so"),
        (lambda x: x.add_external_initializers_from_files_in_memory([], [], []), "by its path"),
        (lambda x: x.add_provider_for_devices([], {}), "calrt.device"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, words):
    options = ort.SessionOptions()
    with pytest.raises(UnsupportedError, match=words):
        ask(options)
        ort.InferenceSession(PAIR, options)


def test_a_load_can_be_cancelled(monkeypatch):
    options = ort.SessionOptions()
    with monkeypatch.context() as patch:
        cancel = options.set_load_cancellation_flag
        patch.setattr("calrt_async.ort.session._read", lambda *_: cancel(True))
        with pytest.raises(ort.capi._pybind_state.ModelLoadCanceled):
            ort.InferenceSession(PAIR, options)
    options.set_load_cancellation_flag(False)
    assert_same(ort.InferenceSession(PAIR, options).run(["z"], {"x": X}), [-X])


@pytest.mark.parametrize(
    "arguments",
    [
        ([CUDA, CPU],),
        ([(CUDA, {"device_id": 0})],),
        ([CUDA, CPU], [{}, {"arena_extend_strategy": "kSameAsRequested"}]),
        (CPU,),
    ],
)
def test_other_providers_are_passed_over_with_a_warning(arguments):
    def call(engine):
        with pytest.warns(UserWarning):
            session = engine.InferenceSession(PAIR, None, *arguments)
        session.disable_fallback()
        session.set_providers([CPU])
        return session.get_providers(), session.get_provider_options(), session.run(None, {"x": X})

    assert_same_result(call)


@pytest.mark.parametrize("arguments", [([3],), ([CPU], [{}, {}]), ([CPU], ["x"]), ({CPU},)])
def test_malformed_providers_are_an_error_without_fallback(arguments):
    assert_same_handler_catches(
        lambda engine: engine.InferenceSession(PAIR, None, *arguments, enable_fallback=0)
    )


def test_a_provider_option_chooses_the_device():
    providers = [(CPU, {"calrt.device": "emu"})]
    assert_same_result(lambda e: e.InferenceSession(PAIR, providers=providers).run(None, {"x": X}))
    options = ort.SessionOptions()
    options.add_provider(*providers[0])
    session = ort.InferenceSession(PAIR, options)
    assert session.model.devices == ("emu:0",)
    for wrong, words in ({"calrt.device": "gpu"}, "no device"), ({"calrt.devise": 1}, "no option"):
        with pytest.raises(InputError, match=words):
            session.set_providers([CPU], [wrong])
    assert session.get_provider_options() == dict(providers)
    session.set_providers([CPU])
    assert session.model.devices == ("xg:0",)
