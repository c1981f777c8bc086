description: Cold, incremental and decode requests past 4K, 64K and 256K, or at the server's limit
model: tiny
tokens: [4K+1, 64K+1, 256K+1]
modes: [single, incremental, decode]
engine: {increment: 8K}
