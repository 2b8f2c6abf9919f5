# After each graph pass, compare the outputs with those before it.
version: 1
extends: default
compare: true
