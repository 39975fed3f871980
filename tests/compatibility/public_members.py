"""The public members of each public class. To make one public, name it here.

`__init__` stands for a constructor that users call. A class that is exported twice is listed once.
Every member of an enum is public, and so is every field of the FPGA driver's `...Args` structs.
"""

_MAPPING = "get items keys values"
_SIMULATOR = "clear_faults corrupt exhaust_memory plugged randomize replug stall stats unplug"

MEMBERS = {
    "calrt_async": {
        "Answer": "finish_reason prompt_length reused_length text tokens",
        "BufferTensor": "dtype name nbytes read read_into shape size swap write",
        "Calbin": """__init__ close create info input_buffer names output_buffer path read verify
            version""",
        "Device": """configure info lost memory models name power_mode release reset
            reset_configuration simulator stats""",
        "DeviceInfo": """__init__ description memory_bytes name path precision priority simulated
            slots sram_bytes sram_mhz type""",
        "Embedder": """closed dimensions embed embed_sync max_tokens name queue_full ready stats
            unload""",
        "Embeddings": "token_count vectors",
        "Future": "add_done_callback cancel cancelled done exception remove_done_callback result",
        "Generator": """closed context_length generate generate_sync name queue_full ready stats
            stream unload""",
        "InputBuffer": f"csrs device in_flight release {_MAPPING}",
        "MemoryUsage": "__init__ peak used",
        "Model": """closed devices infer infer_buffers infer_buffers_sync infer_sync info
            input_buffer inputs map name output_buffer outputs placement queue_full ready session
            stats submit submit_buffers unload""",
        "ModelInfo": """activation_bytes api_version csrs date inputs metadata name node_count
            outputs parameter_bytes producer revision tool_version""",
        "NodePlacement": "device macs name op_type outputs reason",
        "OutputBuffer": f"device in_flight release wait wait_sync {_MAPPING}",
        "Outputs": f"device timing {_MAPPING}",
        "Piece": "finish_reason text token",
        "Placement": "count crossings device_share for_shapes index",
        "PluginProblem": "plugin reason",
        "Quantization": "__init__ axis scale zero_point",
        "Runtime": """__init__ aclose close closed device devices load load_embedder
            load_embedder_sync load_generator load_generator_sync load_sync operators
            plugin_problems stats threads trace""",
        "Session": "close closed infer infer_sync reset",
        "StaticInstance": "arena close inputs outputs run",
        "StaticModel": "__init__ arena_alignment arena_bytes bind close info new_arena parameters",
        "Stats": """batches cancelled completed failed health latency_p50 latency_p90 latency_p99
            queued rejected retried running submitted waiting""",
        "Stream": "aclose close",
        "TensorInfo": "__init__ dtype map_of name optional quantization sequence shape",
        "Timing": "compute modelled queue transfer",
        "Trace": "events",
    },
    "calrt_async.backend": {
        "AsyncNpuBackend": "calrt_submit",
        "BackendInfo": "__init__ api_version name",
        "BriefExecutor": "__init__ run",
        "Carry": "batch_axes returned skips_blanks sources",
        "ConfiguredModel": "options program source",
        "DeviceMemory": "__init__ allocate clear free size usage view",
        "DeviceTensor": "__init__ address dtype shape",
        "Executor": "__init__ close run",
        "ExecutorPool": "__init__ close give_back run take",
        "Fault": "armed clear count randomize script strike",
        "Graph": "constants exposing inputs name nodes outputs types walk",
        "Host": "device_lost device_returned threads",
        "Link": "__init__ corruption count_replays failure half_duplex retries split transfer",
        "LoadOptions": "disable operators",
        "Memory": "allocate free",
        "ModelSource": "csrs graph metadata name original",
        "Node": "attributes domain inputs label name op_type opset outputs subgraphs",
        # What `plugins/emu`, the template for a simulator, overrides or calls.
        "Npu": """__init__ copy_from_device copy_to_device free infer lose_memory memory name
            release resolve simulator step""",
        "NpuBackend": """calrt_activation_bytes calrt_allocate calrt_backend calrt_close
            calrt_configure calrt_copy_from_device calrt_copy_to_device calrt_discover calrt_free
            calrt_infer calrt_infer_resident calrt_memory_usage calrt_open calrt_output_types
            calrt_release calrt_reset calrt_set_power_mode calrt_simulator calrt_step create_npu
            describe device_type link_class name settings_class""",
        "NpuSettings": """count ddr_gb_per_s memory_mb pace retries slots sram_mb sram_mhz tops
            watchdog""",
        "OperatorRegistry": "implements",
        "Pipeline": "__init__ end schedule",
        "Program": "close inputs measure outputs weights",
        "Request": "inputs modelled_time not_before on_cancel on_step seat transfer_time",
        "Seat": "cancelled raise_if_cancelled",
        "SimulatedDevice": """__init__ admit admit_allocation faults lose_memory name power_cycle
            record_copy record_request require_power reset""",
        "Simulator": f"__init__ {_SIMULATOR}",
        "SimulatorStats": """bytes_to_device bytes_to_host faults modelled_compute_time
            modelled_download_time modelled_pipelined_time modelled_upload_time requests""",
        "State": "batch_key prefix read",
        "StateKeeper": "__init__ close step step_brief",
        "Step": "carry inputs state value",
        "StepInfo": "__init__ flops kind name nbytes",
        "TensorType": "__init__ dtype nbytes of rank shape size value",
        "Work": "steps",
    },
    "calrt_async.kit": {"BackendConformance": "backend interruptible plugins settings"},
    "calrt_async.operators": {
        "Operator": """check close compute domain dynamic infer_types op_type optimize pure since
            static_inputs""",
        "OperatorInfo": "custom domain max_inputs max_outputs min_inputs name since",
    },
    "calrt_async.ort": {
        "IOBinding": """__init__ bind_cpu_input bind_input bind_ortvalue_input bind_ortvalue_output
            bind_output clear_binding_inputs clear_binding_outputs copy_outputs_to_cpu get_outputs
            synchronize_inputs synchronize_outputs""",
        "InferenceSession": """__init__ disable_fallback enable_fallback end_profiling get_inputs
            get_modelmeta get_outputs get_overridable_initializers get_profiling_start_time_ns
            get_provider_options get_providers get_session_options io_binding model run run_async
            run_with_iobinding run_with_ort_values set_providers""",
        "ModelMetadata": """custom_metadata_map description domain graph_description graph_name
            producer_name version""",
        "NodeArg": "name shape type",
        "OrtValue": """data_ptr data_type device_name element_type from_dlpack has_value
            is_sparse_tensor is_tensor is_tensor_sequence numpy ortvalue_from_numpy
            ortvalue_from_numpy_with_onnx_type ortvalue_from_shape_and_type shape
            tensor_size_in_bytes update_inplace""",
        "RunOptions": """add_active_adapter add_run_config_entry get_run_config_entry
            log_severity_level log_verbosity_level logid only_execute_path_to_fetches terminate""",
        "SessionOptions": """add_external_initializers
            add_external_initializers_from_files_in_memory add_free_dimension_override_by_denotation
            add_free_dimension_override_by_name add_initializer add_provider
            add_provider_for_devices add_session_config_entry clear_ep_context_data_read_func
            enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse enable_profiling execution_mode
            execution_order get_session_config_entry graph_optimization_level has_providers
            inter_op_num_threads intra_op_num_threads log_severity_level log_verbosity_level logid
            optimized_model_filepath profile_file_prefix register_custom_ops_library
            set_ep_context_data_read_func set_load_cancellation_flag set_provider_selection_policy
            set_provider_selection_policy_delegate use_deterministic_compute
            use_per_session_threads""",
    },
    "calrt_xg": {
        "XgData": "__init__ array dimension dtype length raw_data shape size_in_bytes tokens",
        "XgGraph": "close execute get_output set_input",
        "XgModel": "__init__ allocate_input info init_graph weights",
        "XgModelInfo": "device hardware model_name model_version num_inputs num_outputs",
    },
    "calrt_zynqmp.driver": {
        "Allocations": "__init__ close malloc output upload",
        "Call": "args cost ioctl modelled_cycles",
        "ConvWeights": "__init__ arguments",
        "DeconvWeights": "__init__ arguments",
        "DeviceInfo": "__init__ device_type filter_cap version",
        "Driver": """barrier bypass close concat config_inplace config_norm_param config_power conv
            conv_basic copy deconv device_info diagnose_memory dwconv ewadd exclusive fetch_image
            flush free group_conv inplace invalidate malloc memory_peak memory_size normalize pool
            read read_register reset resize scale split store_image trace version write
            write_register""",
    },
}

# The controls on `device.simulator`, by backend.
CONTROLS = {
    "emu": f"capture {_SIMULATOR}",
    "pcie_sim": _SIMULATOR,
    "usb_sim": _SIMULATOR,
    "zynqmp": f"profile trace {_SIMULATOR}",
}
