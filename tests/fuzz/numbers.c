/* A mutation beside libFuzzer's own: a decimal number becomes one at the edge of some range. */
#include "base/api.h"
#include "base/random.h"

#include <ctype.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed) {
    static const char *const edges[] = {"0",
                                        "1",
                                        "2",
                                        "3",
                                        "-1",
                                        "64",
                                        "0.5",
                                        "1e9",
                                        "1e12",
                                        "1e15",
                                        "1e300",
                                        "1e-300",
                                        "65536",
                                        "16777215",
                                        "2147483647",
                                        "2147483648",
                                        "4294967296",
                                        "999999999999999999",
                                        "-999999999999999999"};
    size_t first = size && seed % 4 == 0 ? tki_key_at(seed, 0) % size : size;
    while (first < size && !isdigit(bytes[first])) first++;
    size_t end = first;
    while (end < size && isdigit(bytes[end])) end++;
    const char *const edge = edges[tki_key_at(seed, 1) % TKI_COUNT(edges)];
    const size_t length = strlen(edge), changed = size - (end - first) + length;
    if (first == size || changed > room) return LLVMFuzzerMutate(bytes, size, room);
    memmove(bytes + first + length, bytes + end, size - end);
    for (size_t i = 0; i < length; i++) bytes[first + i] = (uint8_t)edge[i];
    return changed;
}
