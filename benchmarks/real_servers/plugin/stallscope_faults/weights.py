"""Random weights at the scale of trained ones.

The servers' dummy weights are so small that every prompt has the same logprobs, and then no
comparison of outputs can fail.
"""

import torch


@torch.no_grad()
def randomize_weights(model: torch.nn.Module) -> None:
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.dim() == 2:
            tensor.normal_(std=tensor.shape[1] ** -0.5)
        else:
            # Gemma 4 does not scale its attention scores, so the norm of its queries does.
            tensor.fill_(tensor.numel() ** -0.5 if "q_norm" in name else 1)
