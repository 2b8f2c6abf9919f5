# `default` with the float rewrites that change more than rounding.
version: 1
extends: default
insert:
  - {pass: treadle/fold-scales, before: treadle/channels-last}
schedulers: [treadle/winograd, default]
