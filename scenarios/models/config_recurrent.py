"""Reads the state of a config's recurrent layers."""

from typing import Any

from stallscope.scenarios.models.config_keys import TextConfig


def read_recurrent_state(config: TextConfig, is_lightning: bool) -> dict[str, Any]:
    """The fields of a `RecurrentState`. `is_lightning` is MiniMax's linear attention."""
    heads, head_dim, state_size, groups, conv_kernel = _read_dimensions(config, is_lightning)
    return {
        "heads": heads,
        "head_dim": head_dim,
        "state_size": state_size,
        "groups": groups,
        "conv_kernel": conv_kernel,
        "float32_state": config.mamba_ssm_dtype == "float32",
    }


def _read_dimensions(config: TextConfig, is_lightning: bool) -> tuple[int | None, ...]:
    """In the order of `RecurrentState`'s fields."""
    if config.linear_num_value_heads:  # Gated delta.
        return (
            config.linear_num_value_heads,
            config.linear_value_head_dim,
            config.linear_key_head_dim,
            config.linear_num_key_heads,
            config.linear_conv_kernel_dim,
        )
    if delta := config.linear_attn_config:  # Kimi delta attention, in either spelling.
        size = delta.head_dim
        return delta.num_heads, size, size, delta.num_heads, delta.short_conv_kernel_size
    if heads := config.linear_num_heads:
        head_dim = config.linear_head_dim
        return heads, head_dim, head_dim, heads, config.linear_conv_kernel_dim
    hidden_size = config.hidden_size or 0
    if state_size := config.mamba_d_state:
        width = config.mamba_d_ssm or int(config.mamba_expand * hidden_size)
        if not (heads := config.mamba_n_heads):  # Mamba 1 has a state for each channel.
            return width, 1, state_size, 0, config.mamba_d_conv
        head_dim = config.mamba_d_head if isinstance(config.mamba_d_head, int) else width // heads
        return heads, head_dim, state_size, config.mamba_n_groups, config.mamba_d_conv
    if config.conv_L_cache:  # A short convolution alone.
        return hidden_size, 1, 0, 0, config.conv_L_cache
    if is_lightning:
        head_dim = config.head_dim or hidden_size // config.num_attention_heads
        return config.num_attention_heads, head_dim, head_dim, 0, 1
    raise ValueError(
        "layer_types: the model has recurrent layers, but no known key gives their state's size"
    )
