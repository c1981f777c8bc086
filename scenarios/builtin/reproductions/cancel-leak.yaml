description: A cancelled request's blocks are never released, so the next request is never admitted
fault: cancel-leak
model: gemma-4-31b
requests:
  - {tokens: 4K, output_tokens: 64, cancel_after_output_tokens: 8}
  - {tokens: 4K, start_after: 0}
engine:
  full_pool_blocks: 385
cpu:
  model: tiny
