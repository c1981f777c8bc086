description: Cancellations while queued, in prefill and in decode, then a resumed prompt
model: tiny
requests:
  - {tokens: 3K, output_tokens: 32}
  - {tokens: 3K, cancel_after_seconds: 0, count: 4}
  - {tokens: 3K, cancel_after_seconds: 0.05, count: 4}
  - {tokens: 1K, output_tokens: 64, cancel_after_output_tokens: 4, count: 4}
  - {tokens: 3K+512, start_after: [0, 1, 2, 3], prefix: {request: 2, tokens: 3K}}
