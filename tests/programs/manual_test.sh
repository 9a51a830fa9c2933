# The samples in README.md, docs/ and the top of the header. Commands run as written, on small stand-ins for their files,
# with flags added that make a run short. tests/install runs the CMake sample, and tests/reference the Python one.

# samples LANGUAGE: writes each to a file samples/PAGE-LINE.LANGUAGE.
samples() {
    mkdir samples
    awk -v language="$1" '
        /^```/ { page = FILENAME; sub(/.*\//, "", page); to = $0 == "```" language ? "samples/" page "-" FNR "." language : ""; next }
        to { print >to }' "$root/README.md" "$root/CHANGELOG.md" "$root"/docs/*.md
}

# Those in C, and the one at the top of the header.
c_samples() {
    samples c
    sed -n '/^    tk_context \*tk = /,/^    return tk_close/p' "$root/trainkit.h" | sed '/return tk_close/q' >samples/top.c
}

# split_for_frame SAMPLE: writes the two files that tests/manual/frame.c includes.
split_for_frame() {
    : >functions.inc && : >statements.inc
    awk '/^static/ { inside = 1 } { print >(inside ? "functions.inc" : "statements.inc") } /^(static.*)?}$/ { inside = 0 }' "$1"
}

# stand_in NAME BODY
stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod +x "$1"; }

make_files() {
    text 30000 >input.txt
    cp "$root/tests/fixtures/tokenizers/neox.json" tokenizer.json
    run 0 "$build/train" --use_synthetic_data 1 --tokenizer tokenizer.json --num_layers 1 --hidden_width 8 --num_heads 1 \
        --max_context_width 128 --max_steps 0 --save_final_model 1 --model_dir gpt2
}

test_the_c_samples_build_and_run() {
    make_files
    c_samples
    for sample in samples/*.c; do
        # A small model, few steps, and no measuring of the machine.
        sed 's/ 128, / 8, /; s/batch = [0-9]*, .length = 64/batch = 1, .length = 8/; s/steps = 2000/steps = 2/' "$sample" >small.c
        if grep -q 'tk_cuda\|CUDA' small.c; then # tests/cuda/programs.sh builds the same lines with nvcc
            has "$root/tests/cuda/vendored.c" "tk_cuda()" '#include "trainkit_cuda.cuh"'
            continue
        elif grep -q '^int main' small.c; then
            link_program small.c -include trainkit.h
        else
            split_for_frame small.c
            link_program "$root/tests/manual/frame.c" -I. -Wno-unused
        fi
        run 0 ./program
        if grep -q 'gpt.block = block' "$sample" && grep -q '%d %.3f' "$sample"; then # It prints each step's loss.
            holds "$(tail -n 1 out | cut -d ' ' -f 2) < $(head -n 1 out | cut -d ' ' -f 2) - 0.5"
        fi
    done
}

# as_cpp NAME SOURCE: checks the source against the headers' declarations, and adds its errors to the file `errors`.
as_cpp() {
    g++ -std=c++17 -x c++ -fsyntax-only -I"$root" -I. -include trainkit_cuda.cuh "$2" 2>err ||
        { echo "$1:" && grep error: err; } >>errors
}

test_the_c_samples_and_the_examples_compile_as_cpp() {
    command -v g++ >/dev/null || skip "install g++"
    : >errors
    c_samples
    has samples/top.c tk_open
    for sample in samples/*.c; do
        sed '/^#define TRAINKIT_.*IMPLEMENTATION/d' "$sample" >declared.c
        if grep -q '^int main' declared.c; then
            as_cpp "$sample" declared.c
        else
            split_for_frame declared.c
            as_cpp "$sample" "$root/tests/manual/frame.c"
        fi
    done
    for example in "$root"/examples/*.c; do as_cpp "$example" "$example"; done
    same "$(cat errors)" ""
}

make_stand_ins() {
    mkdir build bin web data
    cp -R gpt2 my-gpt
    mkdir HuggingFaceTB && cp -R gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
    echo '{% for m in messages %}{{ m.content + eos_token }}{% endfor %}' >HuggingFaceTB/SmolLM2-135M-Instruct/chat_template.jinja
    echo '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}' >chats.jsonl
    cp "$root/tests/fixtures/questions.jsonl" hellaswag_val.jsonl
    for name in train.txt held_out.txt book.txt web/a.txt data/a.txt; do cp input.txt $name; done
    sed 's/.*/{"text": "&"}/' input.txt >answers.jsonl
    gzip <answers.jsonl >code.jsonl.gz && gzip <book.txt >book.txt.gz
    run 0 "$build/tokenize" --input input.txt --output val.bin
    echo '{"num-layers": 1, "hidden-size": 16, "num-attention-heads": 1, "max-position-embeddings": 16}' >pythia-14m.yml
    cp pythia-14m.yml pythia-160m.yml && echo '{"log-interval": 1}' >local.yml
    cp -R "$root/tests/fixtures/mixtral" mixtral-8x7b
    echo '{"model_type": "mixtral", "num_hidden_layers": 4}' >mixtral-8x7b/config.json
    printf '#include "trainkit.h"\nint main(void) { return tk_close(tk_open((tk_context_desc){0})); }\n' >main.c
    cp "$root/trainkit.h" . && : >cuda.cu && : >main.cu

    for program in generate tokenize export score; do ln -s "$build/$program" build; done
    stand_in build/train "case \"\$*\" in *chatml*) width=32 ;; *) width=16 ;; esac
        case \"\$*\" in *hidden_width*) set -- \"\$@\" --hidden_width 12 --num_heads 2 --num_layers 1 ;; esac
        case \"\$*\" in *'max_steps 0'*) steps=0 ;; *) steps=1 ;; esac
        exec '$build/train' \"\$@\" --max_steps \$steps --validation_batches 1 --max_context_width \$width"
    for program in dpo reward_model distill grpo; do stand_in build/$program "exec '$build/$program' \"\$@\" --steps 1 --batch 8"; done
    stand_in build/research "exec '$build/research' \"\$@\" --steps 1 --layers 1 --width 16 --heads 2 --context 16"
    stand_in build/bench "case \"\$*\" in *matmul*) sizes='--m 8' ;; *attention*) sizes='--length 8' ;; *) sizes='--m 8 --n 8 --length 8' ;; esac
        exec '$build/bench' \"\$@\" \$sizes --copies 1 --repeats 1 --ceilings 0"
    # These would reach other machines, or take minutes. A launcher's run is planned for its 16 ranks.
    for launcher in mpirun srun torchrun; do
        stand_in bin/$launcher "while [ \"\$1\" != build/train ]; do shift; done; shift
            exec '$build/train' \"\$@\" --dry_run 1 --nproc 16"
    done
    for program in python3 llama-quantize llama-cli; do stand_in bin/$program true; done
    stand_in bin/nvcc true
    stand_in bin/make "exec '$(command -v make)' -n -C '$root' BUILD='$build' \"\$@\""
    stand_in bin/cc "PATH='$PATH' exec ${CC:-cc} \"\$@\" -O0"
}

test_the_commands_run() {
    ! "$build/train" --config missing 2>&1 | grep -q "needs libyaml" || skip "install libyaml (libyaml-dev on Debian)"
    gzip <"$work/text" >text.gz || skip "needs gzip"
    if ! tiny --training_dir text.gz >out 2>err && grep -q TRAINKIT_ZLIB err; then skip "needs zlib's headers"; fi
    make_files
    make_stand_ins
    samples sh
    for sample in samples/*.sh; do
        rm -rf saves tuned
        grep -q build/train "$sample" || cp -R HuggingFaceTB/SmolLM2-135M-Instruct tuned
        echo Hi | run 0 env PATH="$PWD/bin:$PATH" sh -e "$sample"
    done
    holds "$(find samples -name '*.sh' | wc -l) > 10"
}

test_the_manual_names_only_what_exists() {
    cat "$root/README.md" "$root/CHANGELOG.md" "$root"/docs/*.md | tr -c 'A-Za-z0-9_' '\n' | grep -E '^(tk|TK|TRAINKIT)_.*[^_]$' | sort -u >named
    cat "$root/trainkit.h" "$root/trainkit_cuda.cuh" | tr -c 'A-Za-z0-9_' '\n' | sort -u >defined
    same "$(comm -23 named defined)" TRAINKIT_URL
    for page in "$root/README.md" "$root/CHANGELOG.md" "$root"/docs/*.md; do
        tr ']' '\n' <"$page" | sed -n 's/^(\([^):]*\)).*/\1/p' >links
        while IFS='#' read -r path heading; do
            target=${page%/*}/${path:-${page##*/}}
            [ -e "$target" ] || fail "$page links to $path"
            [ -z "$heading" ] || sed -n 's/^#* //p' "$target" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-' | grep -qx -e "$heading" ||
                fail "$page links to $path#$heading"
        done <links
    done
}
