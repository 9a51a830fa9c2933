/* build/tokenize turns a text into token ids. */
#include "encode.h"

int main(int argc, char **argv) {
    const options chosen = parse_options(argc, argv);
    encode(&chosen);
    return 0;
}
