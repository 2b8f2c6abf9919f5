version: 1
extends: default
schedulers: [cache-blocks, default]
options:
  cache-blocks: {side: 16}
