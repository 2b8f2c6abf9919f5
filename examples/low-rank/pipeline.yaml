version: 1
extends: default
insert:
  - {pass: low-rank, after: simplify, options: {tolerance: 0.001}}
