description: Pool sizing forgets the reserved block, so the full context is refused
fault: null-block
model: gemma-4-31b
tokens: [256K]
modes: [chunked]
engine:
  max_length: 256K
  # Given a size, so that only the full pool is sized by the faulty rule.
  sliding_pool_blocks: 1024
cpu:
  model: tiny
  engine:
    admit_only: true
