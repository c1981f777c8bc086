description: An abort drops another request's unfinished prefill from the running queue
fault: abort-in-prefill
model: gemma-4-31b
requests:
  - {tokens: 256, output_tokens: 64, cancel_after_output_tokens: 3}
  - {tokens: 4K+1, start_after: 0, start_on: first_token}
engine:
  token_budget: 1K
cpu:
  model: tiny
