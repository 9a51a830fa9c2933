/* build/tokenize turns a text into token ids, or trains a tokenizer. */
#include "encode.h"
#include "train.h"

int main(int argc, char **argv) {
    const options chosen = parse_options(argc, argv);
    if (chosen.train) {
        train(&chosen);
    } else {
        encode(&chosen);
    }
    return 0;
}
