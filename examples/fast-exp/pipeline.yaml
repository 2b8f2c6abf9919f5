version: 1
extends: default
insert:
  - {pass: fast-exp, before: expand-elementary}
