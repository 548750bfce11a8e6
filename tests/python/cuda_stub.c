/* Stands in for libcuda and libnvrtc, as far as `croton devices` calls them.
   The environment gives each one's version. */
#include <stdlib.h>
#include <string.h>

static int version(const char *library) { return atoi(getenv(library)); }

int cuDriverGetVersion(int *out) { *out = version("STUB_DRIVER"); return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cuDeviceGetName(char *out, int room, int device) { strcpy(out, "Stub"); return 0; }
/* The compute capability is 9.0, and every other attribute is 8. */
int cuDeviceGetAttribute(int *out, int which, int device) { *out = which == 75 ? 9 : which == 76 ? 0 : 8; return 0; }
int cuDeviceTotalMem_v2(size_t *out, int device) { *out = 1 << 30; return 0; }

int nvrtcVersion(int *major, int *minor) { *major = version("STUB_NVRTC"); *minor = 9; return 0; }
int nvrtcGetNumSupportedArchs(int *out) { *out = 1; return 0; }
int nvrtcGetSupportedArchs(int *out) { *out = 90; return 0; }
