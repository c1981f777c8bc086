description: Short requests keep passing a long one that needs the whole pool
fault: starvation
model: gemma-4-31b
requests:
  - {tokens: 4K, start_seconds: 0.01}
  - {tokens: 64, output_tokens: 4, count: 32, interval_seconds: 0.03}
engine:
  full_pool_blocks: 257
cpu:
  model: tiny
