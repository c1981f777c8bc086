"""RMS norm, RoPE and the cache write."""

import pytest
import torch

from stallscope.kernels.reference import apply_projection
from stallscope.kernels.spec import Projection, compute_rope_frequencies


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("dim", "norm_dim", "rotary_dim", "rope_fraction"),
    [
        (64, 0, 0, 0),
        (64, 64, 0, 0),
        (96, 96, 96, 1),
        (128, 0, 128, 1),
        (512, 512, 512, 0.25),
        (576, 512, 64, 1),
        (192, 192, 64, 1),
        (96, 64, 0, 0),
    ],
)
def test_rows_are_projected_into_their_slots(
    implementation, dim, norm_dim, rotary_dim, rope_fraction, dtype
):
    generator, device = torch.Generator().manual_seed(0), implementation.device
    dtype = implementation.get_supported_dtype(dtype)
    source = torch.randn(131, 3, dim, generator=generator).to(device, dtype)
    slots = torch.randperm(200, generator=generator).to(device)
    positions = torch.randint(2**20, (131,), generator=generator).to(device)
    projection = Projection(
        (0.5 + torch.rand(norm_dim, generator=generator)).to(device) if norm_dim else None,
        compute_rope_frequencies(rotary_dim, 1e6, rope_fraction).to(device) if rotary_dim else None,
    )
    destination = source.new_full((200, 3, dim), 7)

    implementation.create_backend().write_cache(
        source, destination, slots[:131], positions, projection
    )

    expected = apply_projection(source.double(), positions, projection)
    actual = destination[slots[:131]].double()
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert (destination[slots[131:]] == 7).all()


def test_in_place_write_equals_out_of_place_write(implementation):
    device = implementation.device
    rows = torch.randn(33, 2, 64).to(device, torch.float16)
    out_of_place, indices = torch.empty_like(rows), torch.arange(33, device=device)
    projection = Projection(None, compute_rope_frequencies(64, 1e4).to(device))
    for destination in (out_of_place, rows):
        implementation.create_backend().write_cache(rows, destination, indices, indices, projection)
    assert torch.equal(rows, out_of_place)


def test_latent_projection_normalizes_prefix_and_rotates_suffix():
    row = torch.tensor([[[3.0, -3.0, 1.0, 0.0]]])
    projection = Projection(torch.tensor([2.0, 1.0]), torch.tensor([torch.pi / 2]))
    projected = apply_projection(row, torch.tensor([1]), projection)
    torch.testing.assert_close(projected, torch.tensor([[[2.0, -1.0, 0.0, 1.0]]]))


def test_proportional_rope_keeps_standard_exponents():
    frequencies = compute_rope_frequencies(512, 1e6, 0.25)
    assert frequencies[:64].tolist() == pytest.approx([1e6 ** (-2 * i / 512) for i in range(64)])
    assert frequencies[64:].tolist() == [0] * 192
