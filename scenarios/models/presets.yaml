gemma-4-31b:
  description: Gemma 4 31B
  layer_count: 60
  position_limit: 262144
  pattern: &gemma [sliding, sliding, sliding, sliding, sliding, full]
  qkv_norm: true
  sliding: {heads: 32, kv_heads: 16, head_dim: 256, window: 1024}
  full: {heads: 32, kv_heads: 4, head_dim: 512, rope_theta: 1000000, rope_fraction: 0.25, k_eq_v: true}

gemma-4-26b-a4b:
  description: Gemma 4 26B-A4B
  layer_count: 30
  position_limit: 262144
  pattern: *gemma
  qkv_norm: true
  sliding: {heads: 16, kv_heads: 8, head_dim: 256, window: 1024}
  full: {heads: 16, kv_heads: 2, head_dim: 512, rope_theta: 1000000, rope_fraction: 0.25, k_eq_v: true}

gemma-4-e4b:
  description: Gemma 4 E4B; the last 18 layers share KV
  layer_count: 42
  position_limit: 131072
  pattern: *gemma
  qkv_norm: true
  kv_shared_layers: 18
  sliding: {heads: 8, kv_heads: 2, head_dim: 256, window: 512}
  full: {heads: 8, kv_heads: 2, head_dim: 512, rope_theta: 1000000, rope_fraction: 0.25}

embeddinggemma-2:
  description: EmbeddingGemma 2; bidirectional
  layer_count: 24
  position_limit: 262144
  intended_length: 8192
  pattern: *gemma
  qkv_norm: true
  causal: false
  sliding: {heads: 4, kv_heads: 2, head_dim: 256, window: 512}
  full: {heads: 4, kv_heads: 1, head_dim: 512, rope_theta: 1000000}

llama-3.1-8b:
  description: Llama 3.1 8B, without its RoPE scaling
  layer_count: 32
  position_limit: 131072
  notes: ["RoPE scaling 'llama3' is not modelled; plain RoPE runs in its place"]
  full: {heads: 32, kv_heads: 8, head_dim: 128, rope_theta: 500000}

gpt-oss-20b:
  description: gpt-oss 20B; sinks, without YaRN
  layer_count: 24
  position_limit: 131072
  notes: ["RoPE scaling 'yarn' is not modelled; plain RoPE runs in its place"]
  pattern: [sliding, full]
  sliding: {heads: 64, kv_heads: 8, head_dim: 64, window: 128, rope_theta: 150000, sinks: true}
  full: {heads: 64, kv_heads: 8, head_dim: 64, rope_theta: 150000, sinks: true}

deepseek-v3:
  description: DeepSeek V3; latent attention
  layer_count: 61
  position_limit: 163840
  notes: ["RoPE scaling 'yarn' is not modelled; plain RoPE runs in its place"]
  pattern: [latent]
  latent: {heads: 128, head_dim: 576, v_head_dim: 512}

qwen3.5-27b:
  description: Qwen3.5 27B; three gated delta layers to each attention layer
  layer_count: 64
  position_limit: 262144
  notes:
    - the RMS norm on Q and K is not modelled
    - partial RoPE (0.25) is not modelled; all channels rotate
  pattern: [recurrent, recurrent, recurrent, full]
  full: {heads: 24, kv_heads: 4, head_dim: 256, rope_theta: 10000000}
  recurrent: {heads: 48, head_dim: 128, state_size: 128, groups: 16, float32_state: true}

llama-4-scout:
  description: Llama 4 Scout; chunked local attention
  layer_count: 48
  position_limit: 10485760
  notes:
    - the RMS norm on Q and K is not modelled
    - layers without RoPE are not modelled; plain RoPE runs on every layer
    - RoPE scaling 'llama3' is not modelled; plain RoPE runs in its place
  pattern: [chunked, chunked, chunked, full]
  chunked: {heads: 40, kv_heads: 8, head_dim: 128, chunk: 8192, rope_theta: 500000}
  full: {heads: 40, kv_heads: 8, head_dim: 128, rope_theta: 500000}

tiny:
  description: Gemma 4's layer pattern, small enough for a CPU
  layer_count: 12
  position_limit: 262144
  pattern: *gemma
  qkv_norm: true
  sliding: {heads: 2, kv_heads: 1, head_dim: 32, window: 1024}
  full: {heads: 2, kv_heads: 1, head_dim: 64, rope_theta: 1000000, rope_fraction: 0.25, k_eq_v: true}
