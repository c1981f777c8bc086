description: A burst of requests that share a prefix, then a drain
model: tiny
requests:
  - {tokens: 2K, output_tokens: 8}
  - {tokens: 3K, output_tokens: 16, start_after: 0, prefix: {request: 0, tokens: 2K}, count: 16}
  - {tokens: 64, output_tokens: 32, start_after: 0, count: 16, interval_seconds: 0.01}
  - {tokens: 3K+1, start_after: [1, 2]}
