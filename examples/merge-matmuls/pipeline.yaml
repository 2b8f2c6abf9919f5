version: 1
extends: default
insert:
  - {pass: merge-matmuls, after: simplify, options: {max_columns: 2048}}
