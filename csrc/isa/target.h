// Compiles a stretch of a file for an instruction set, with no compiler flag that would tie the whole build to it.
#pragma once

#define THERMO_PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define THERMO_BEGIN_TARGET(features) \
  THERMO_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define THERMO_END_TARGET THERMO_PRAGMA(clang attribute pop)
#else
#define THERMO_BEGIN_TARGET(features) THERMO_PRAGMA(GCC push_options) THERMO_PRAGMA(GCC target(features))
#define THERMO_END_TARGET THERMO_PRAGMA(GCC pop_options)
#endif
