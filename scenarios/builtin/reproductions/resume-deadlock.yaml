description: Two resumed prompts hold their cached prefixes while each waits for the other's blocks
fault: resume-deadlock
model: gemma-4-31b
requests:
  - {tokens: 2K}
  - {tokens: 2K}
  - {tokens: 5K, start_after: [0, 1], prefix: {request: 0, tokens: 2K}}
  - {tokens: 5K, start_after: [0, 1], prefix: {request: 1, tokens: 2K}}
engine:
  full_pool_blocks: 385
cpu:
  model: tiny
