// The calls of libcuda that `gradgate doctor` makes, answered from the environment:
// FAKE_CUDA is a version such as 12040, and FAKE_CARDS has three digits a card, such as 075089.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, MAJOR = 75, MINOR = 76 };

static int architecture(int device) {
  int number = 0;
  sscanf(getenv("FAKE_CARDS") + 3 * device, "%3d", &number);
  return number;
}

int cuInit(unsigned flags) { return *getenv("FAKE_CARDS") ? SUCCESS : NO_DEVICE; }

int cuDriverGetVersion(int* version) {
  *version = atoi(getenv("FAKE_CUDA"));
  return SUCCESS;
}

int cuDeviceGetCount(int* count) {
  *count = strlen(getenv("FAKE_CARDS")) / 3;
  return SUCCESS;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return SUCCESS;
}

int cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "Fake %d", architecture(device));
  return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = (size_t)24 << 30;
  return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == MAJOR ? architecture(device) / 10 : architecture(device) % 10;
  return attribute == MAJOR || attribute == MINOR ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorString(int status, const char** text) {
  *text = status == NO_DEVICE ? "no CUDA-capable device is detected" : NULL;
  return SUCCESS;
}
