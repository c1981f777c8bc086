description: One attention launch that runs for seconds
model:
  name: one-layer
  layer_count: 1
  full: {heads: 16, kv_heads: 2, head_dim: 128}
tokens: [640K]
modes: [single]
cpu:
  model:
    name: one-layer
    layer_count: 1
    full: {heads: 2, kv_heads: 1, head_dim: 64}
  tokens: [24K]
