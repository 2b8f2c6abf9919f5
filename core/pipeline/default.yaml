# Names carry their distribution, so that no installed plugin can change this pipeline.
version: 1
passes:
  - treadle/simplify-regions
  - treadle/raise-loops
  - treadle/host-sorts
  - treadle/decompose
  - treadle/fold-scales
  - treadle/channels-last
  - treadle/fold-views
  - treadle/simplify
  - treadle/raise-attention
  - treadle/raise-variance
  - treadle/merge-reductions
  - treadle/fuse
  - treadle/vectorize
  - treadle/expand-elementary
  - treadle/prefetch-rows
  - treadle/unroll
  - treadle/promote-registers
  - treadle/emulate-shuffles
  - treadle/barriers
  - treadle/limit-prepared
  - treadle/plan-memory
schedulers:
  - treadle/mma
  - treadle/matmul
  - treadle/winograd
  - treadle/direct-convolution
  - treadle/convolution
  - treadle/window
  - treadle/attention
  - treadle/fourier
  - treadle/elementwise
  - treadle/row-norm
  - treadle/reduction
  - treadle/scan
  - treadle/scatter
  - treadle/interleave
  - treadle/compress
  - treadle/sorting-network
  - treadle/search
  - treadle/hand-written
  - treadle/sequential
  - treadle/naive
# These change more than rounding, so only `fast` runs them. The lists above give their places.
remove: [treadle/fold-scales, treadle/winograd]
