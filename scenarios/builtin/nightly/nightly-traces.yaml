description: Concurrent requests with shared prefixes, cancellations and preemption in a small pool
model: gemma-4-31b
requests:
  - {tokens: 3K+1, output_tokens: 40}
  - {tokens: 4K, start_after: 0, prefix: {request: 0, tokens: 3K+1}}
  - {tokens: 2K+7, output_tokens: 20, count: 2, prefix: {request: 0, tokens: 1000}}
  - {tokens: 4K, start_seconds: 0.1, cancel_after_seconds: 0.05}
  - {tokens: 5K, start_after: 1, cancel_after_seconds: 0.05}
  - {tokens: 300, start_after: 1, output_tokens: 64, cancel_after_output_tokens: 9}
  - {tokens: 1K, start_after: [4, 5], output_tokens: 40, count: 6}
engine:
  token_budget: 2K
  full_pool_blocks: 391
cpu:
  model: tiny
