description: Tiles of 128 at head size 512 do not fit shared memory
fault: tile-overflow
model: gemma-4-31b
tokens: [4K+1]
modes: [single]
cpu:
  model:
    name: tiny-256
    layer_count: 1
    full: {heads: 2, kv_heads: 1, head_dim: 256}
  engine:
    compile_for: sm_86
