import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import CalrtError, InputError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_node_agrees, normal, run_outputs
from tests.support.models import run_reference


@given(parts=st.integers(1, 2), length=st.integers(1, 9), axis=st.sampled_from([0, 1, -2]))
def test_transform_follows_its_definition(parts, length, axis):
    x = normal(3, 5, parts) if axis else normal(5, 3, parts)
    signal = np.moveaxis(x, axis, -2) @ np.array([1, 1j][:parts])
    waves = np.exp(-2j * np.pi * np.outer(range(min(length, 5)), range(length)) / length)
    spectrum = signal[:, :length] @ waves
    expected = np.moveaxis(np.stack([spectrum.real, spectrum.imag], -1), -2, axis)
    assert_node_agrees("DFT", x, length, axis, oracle=lambda *_: [expected.astype(np.float32)])


@pytest.mark.parametrize("length", [7, 8])
def test_one_sided_round_trip(length):
    x = normal(2, length, 1)
    (spectrum,) = run_outputs("DFT", x, onesided=1)
    assert_close(run_outputs("DFT", spectrum, length, onesided=1, inverse=1), [x], OPERATOR)


@given(step=st.integers(1, 9), length=st.integers(2, 16), onesided=st.integers(0, 1))
def test_short_time_transform(step, length, onesided):
    inputs = (normal(2, 40, 1), step, normal(length), length)
    assert_node_agrees(
        "STFT", *inputs, onesided=onesided, tolerance=OPERATOR._replace(absolute=1e-4)
    )


def test_short_time_transform_of_a_signal_without_the_last_axis():
    assert_node_agrees("STFT", normal(2, 40), 4, normal(8), 8)


@pytest.mark.parametrize(("bands", "length", "top"), [(80, 400, 8000), (10, 512, 7600)])
def test_mel_matrix(bands, length, top):
    inputs = (bands, length, 16000, np.float32(20), np.float32(top))
    assert_node_agrees("MelWeightMatrix", *inputs, oracle=run_reference)


def test_bad_lengths():
    with pytest.raises(InputError, match="frame_step is 0"):
        run_outputs("STFT", normal(1, 8, 1), 0)
    with pytest.raises(CalrtError, match="the limit is"):
        run_outputs("DFT", normal(1, 8, 1), 2**50)


def test_faint_bins_of_a_steady_signal_keep_their_phase():
    levels = np.linspace(0.1, 0.11, 5000, dtype=np.float32)
    window = np.hanning(21)[:20].astype(np.float32)
    (y,) = run_outputs("STFT", levels.repeat(20)[None, :, None], np.array(20), window)
    spectrum = levels[:, None].astype(float) * np.fft.rfft(window.astype(float))
    np.testing.assert_allclose(y[0] @ [1, 1j], spectrum, rtol=1e-4)
