// The few things that compilers spell differently.
#pragma once

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

#if defined(__GNUC__) || defined(__clang__)  // clang-cl defines only the second
#define GNU_SYNTAX
#define INLINE inline __attribute__((always_inline))
// A function that gets the registers to itself, with all that it calls inlined.
#define KERNEL __attribute__((noinline, flatten))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
#define INLINE __forceinline
#define KERNEL __declspec(noinline)
#define UNROLL
#define NO_UNROLL
#endif

#ifdef _MSC_VER  // clang-cl too, which warns of the attribute. The member then takes a few bytes.
#define MAY_BE_EMPTY
#else
#define MAY_BE_EMPTY [[no_unique_address]]
#endif
