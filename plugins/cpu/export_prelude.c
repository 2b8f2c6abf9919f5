/* What an exported program asks of its compiler. */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* for POSIX under -std=c11, and for the affinity mask */
#endif

#if defined(__cplusplus) || !defined(__GNUC__)
#error "build this file as C, with GCC or Clang; its header suits C++ too"
#endif
#if __SIZEOF_POINTER__ != 8 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __FLT_EVAL_METHOD__ == 2
#error "this file needs a 64-bit little-endian target with no excess precision"
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "-ffast-math, -Ofast and their parts change this file's results; add -fno-fast-math"
#endif

/* GCC contracts across statements by default. Clang does so only with -ffp-contract=fast. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#else
#pragma GCC optimize("fp-contract=off")
#endif
#pragma GCC diagnostic ignored "-Wpsabi" /* no vector crosses a boundary of this file */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "prefix.h"

#define POOL_API static
