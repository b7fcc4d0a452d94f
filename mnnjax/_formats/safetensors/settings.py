"""A checkpoint's `quantization_config`, and which of its settings are known to be harmless.

A setting can change what the codes mean, or add a step to the model, as GPTQModel's `rotation` does. Nothing
in the tensors shows that, so a setting that is not listed here is refused, unless it is null or empty.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from mnnjax._formats.json_settings import Settings

Harmless = Mapping[str, Collection[object] | None]  # the harmless values of each key; None if all are


def _with_any_value(keys: str) -> dict[str, None]:
    return dict.fromkeys(keys.split())


_GPTQ_AND_AWQ: Harmless = {
    # The readers check these, or find them again in the tensors.
    **_with_any_value("""quant_method method checkpoint_format format version bits w_bit group_size
        q_group_size sym zero_point desc_act static_groups pack_dtype scale_dtype meta dynamic
        extra_config"""),
    # These say which layers are quantized.
    **_with_any_value("""lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize
        module_name_preceding_first_block quant_block_list to_quant_block_names"""),
    # These record how the codes were found.
    **_with_any_value("""damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse v2
        v2_alpha pack_impl dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs
        model_name_or_path model_file_base_name provider autoround_version model_free iters lr minmax_lr
        nsamples n_samples seqlen train_bs gradient_accumulate_steps amp low_gpu_mem_usage use_quant_input
        enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning enable_alg_ext"""),
    # These choose another library's kernels.
    **_with_any_value("""backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
        do_fuse fuse_max_seq_len modules_to_fuse"""),
    "data_type": ("int", "int_sym", "int_asym"),
    "is_marlin_format": (False,),
    "awq_gemm_checkpoint": (False,),
}
_FORMATS = ("pack-quantized", "pack_quantized", "int-quantized", "naive-quantized", "mixed-precision")
_COMPRESSED_TENSORS: Harmless = {
    # Activations and the cache stay floats here, which only rounds less.
    **_with_any_value("""config_groups ignore version quantization_status global_compression_ratio
        kv_cache_scheme sparsity_config run_compressed dequantize use_optimized_inference"""),
    "quant_method": ("compressed-tensors", "compressed_tensors", "sparseml"),
    "format": _FORMATS,
}
_GROUP: Harmless = {
    **_with_any_value("targets weights input_activations output_activations"),
    "format": _FORMATS,
}
_WEIGHTS: Harmless = {
    **_with_any_value("num_bits symmetric group_size actorder observer observer_kwargs scale_dtype zp_dtype"),
    "type": ("int",),
    "strategy": ("tensor", "channel", "group"),
    "dynamic": (False,),
}


def quantization_settings(folder: Path) -> Settings:
    config = Settings.if_present(folder / "config.json")
    sections = [config.section(key) for key in ("quantization_config", "compression_config")]
    sections.append(config.section("text_config").section("quantization_config"))
    for name in ("quantize_config.json", "quant_config.json"):  # AutoGPTQ's and AutoAWQ's own
        sections.append(Settings.if_present(folder / name))
    return next((section for section in sections if section.values), sections[0])


def _check(settings: Settings, harmless: Harmless) -> None:
    for key, value in settings.values.items():
        allowed = harmless.get(key, ())
        if value not in (None, "", [], {}) and allowed is not None and value not in allowed:
            raise settings.refusal(
                key, "that may change what the weights compute. Use a checkpoint that was made without it"
            )


def check_gptq_or_awq(settings: Settings) -> None:
    """Checks the settings of the model, those that single layers override, and the quantizer's own file."""
    own_file = Settings.if_present(settings.path.with_name("quantize_config.json"))
    for section in (settings, own_file):
        _check(section, _GPTQ_AND_AWQ)
        for pattern in (overrides := section.section("dynamic")).values:
            if isinstance(overrides.values[pattern], dict):
                _check(overrides.section(pattern), _GPTQ_AND_AWQ)


def integer_weight_settings(settings: Settings) -> list[Settings]:
    """Checks compressed-tensors' settings, and returns those of each group of layers with integer codes."""
    _check(settings, _COMPRESSED_TENSORS)
    groups, found = settings.section("config_groups"), []
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        if weights.values.get("type") != "float":  # whose tensors have other types, and are refused for that
            _check(group, _GROUP)
            _check(weights, _WEIGHTS)
            found.append(weights)
    return found
