description: Run with an empty Triton cache, so that every kernel is compiled
model: llama-3.1-8b
tokens: [4K+1]
modes: [single]
cpu:
  model:
    name: tiny-64
    layer_count: 1
    full: {heads: 2, kv_heads: 1, head_dim: 64}
  engine:
    compile_for: sm_90
