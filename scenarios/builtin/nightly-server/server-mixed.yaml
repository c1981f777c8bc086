description: Prefills in one batch with three decoding requests
model: tiny
tokens: [17, 4K+1, 16K+1]
modes: [single]
engine:
  neighbours:
    - {tokens: 1}
    - {tokens: 77}
    - {tokens: 1K-8}
