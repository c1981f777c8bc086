description: One request that grows token by token from nothing to 256K
# The full layer of tiny, alone: each token reads all the keys before it.
model:
  name: one-layer
  layer_count: 1
  qkv_norm: true
  full: {heads: 2, kv_heads: 1, head_dim: 64, rope_theta: 1000000, rope_fraction: 0.25, k_eq_v: true}
tokens: [256K]
modes: [decode]
engine: {decode_tokens: 256K}
cpu:
  tokens: [4K+1]
