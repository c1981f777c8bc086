description: Blocks behind the window are never recycled, so the request preempts itself forever
fault: preempt-loop
model: gemma-4-31b
tokens: [4K, 4K+1]
modes: [chunked]
engine:
  token_budget: 1024
  sliding_pool_blocks: 257
cpu:
  model: tiny
