# Each way to get trainkit, used outside the checkout. `make test-install` runs these. They build at -O0, which is quick.

# works COMMAND...: runs a build of tests/api/release_1.c, which trains, resumes and exports.
works() {
    cp "$work/text" input.txt
    run 0 "$@"
    has out "all as promised"
}

# A repository of the working tree as it is, committed or not.
make_repository() {
    mkdir repository
    (cd "$root" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$OLDPWD/repository")
    git -C repository init -q -b main
    git -C repository add -A
    git -C repository -c user.name=test -c user.email=test@example.com commit -q -m Test
}

test_make_install_gives_programs_headers_and_a_pkg_config_file() {
    run 2 make -C "$root" install BUILD="$build" PREFIX=relative
    has err "PREFIX has to start with /"
    prefix="$PWD/a prefix"
    run 0 make -C "$root" install BUILD="$build" PREFIX="$prefix"
    run 0 "$prefix/bin/trainkit-train" --training_dir "$work/text" --num_layers 1 --hidden_width 16 --max_steps 2 \
        --max_context_width 8 --checkpoint_dir saves
    [ -z "$NVCC" ] || has err "CUDA finds no GPU" # and so the backend was found
    run 0 "$prefix/bin/trainkit-export" --checkpoint saves --model_dir model
    run 0 "$prefix/bin/trainkit-generate" --model_dir model --max_new_tokens 3
    printf ab | run 0 "$prefix/bin/trainkit-tokenize" --input -
    has out "[97, 98]"
    run 0 "$prefix/bin/trainkit-bench" --version
    export PKG_CONFIG_PATH="$prefix/share/pkgconfig"
    same "trainkit $(pkg-config --modversion trainkit)" "$(cat out)"
    cp "$root/tests/api/release_1.c" .
    eval "run 0 cc release_1.c $(pkg-config --cflags --libs trainkit)"
    works ./a.out
    run 0 make -C "$root" uninstall PREFIX="$prefix"
    same "$(find "$prefix" ! -type d)" ""
}

# ---- From the tarball and from a git URL, to each of the three jobs ----

# install_from FOLDER: `make install` there, into ./prefix. The first test that calls this builds everything. The others
# show that their sources are the same, and then link its objects.
install_from() {
    source=$1 first=$work/first-build
    set --
    if [ -d "$first" ]; then
        run 0 diff -r -x .git -x build -x revision.sh "$first" "$source" # git archive writes the commit into that script
        mkdir "$source/build"
        cp -R "$first/build/objects" "$source/build"
        set -- --assume-old=build/headers-folder --assume-old=build/format-flags
    fi
    run 0 env MAKEFLAGS= MAKELEVEL=0 make -C "$source" install PREFIX="$PWD/prefix" BUILD=build CFLAGS=-O0 MPICC= NVCC= "$@"
    [ -d "$first" ] || cp -R "$source" "$first"
    rm -rf "$source" # What is installed has to stand alone.
}

# The README's sample of a changed block, with a model that is small enough for -O0.
readme_sample() {
    # shellcheck disable=SC2016 # Markdown's fences
    sed -n '/^```c$/,/^```$/p' "$root/README.md" | grep -v '^```' |
        sed 's/ 128, / 8, /; s/batch = [0-9]*, .length = 64/batch = 1, .length = 8/'
}

# learns_with_its_own_block PROGRAM: a build of that sample.
learns_with_its_own_block() {
    cp "$work/text" input.txt
    run 0 "$1"
    holds "$(tail -n 1 out | cut -d ' ' -f 2) < $(head -n 1 out | cut -d ' ' -f 2) - 0.5"
}

# The README's steps, on a copy of the installed header. A compiled library is kept under its header's checksum.
vendors_the_header() {
    cp prefix/include/trainkit.h .
    readme_sample >main.c
    library=$work/library-$(cksum <trainkit.h | tr ' ' -).o
    [ -e "$library" ] || run 0 cc -DTRAINKIT_IMPLEMENTATION -x c -c trainkit.h -o "$library"
    run 0 cc main.c "$library" -lm -pthread
    learns_with_its_own_block ./a.out
}

# chat ANSWER: a conversation in which that is the answer to "Hi".
chat() { printf '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "%s"}]}\n' "$1"; }

# answers FOLDER ANSWER
answers() {
    echo Hi | run 0 prefix/bin/trainkit-generate --model_dir "$1" --chat 1 --temperature 0 --max_new_tokens 8 --threads 1
    same "$(cat out)" "$2"
}

# The base model carries its chat template, and gives another answer than the one that LoRA is to teach it.
fine_tunes_a_chat_model() {
    set -- --train_batch_size 1 --max_context_width 32 --lr 0.01 --threads 1 --precision fp32
    chat Yo >base.jsonl
    run 0 prefix/bin/trainkit-train "$@" --model_type llama_v2 --num_layers 1 --hidden_width 32 --num_heads 2 \
        --training_dir base.jsonl --chat_template plain --max_steps 60 --model_dir base
    has base/chat_template.jinja Assistant
    answers base Yo
    chat oY >chats.jsonl
    run 0 prefix/bin/trainkit-train "$@" --model_id base --training_dir chats.jsonl --lora_rank 16 --max_steps 60 --model_dir tuned
    has out "of the parameters are trained" "chat template: the model's"
    answers tuned oY
}

times_a_kernel() {
    run 0 prefix/bin/trainkit-bench --kernel matmul --m 8 --n 32 --k 16 --copies 1 --repeats 3 --ceilings 0 --json 1
    same "$(field flops out)" $((2 * 8 * 32 * 16))
    holds "$(field median_us out) > 0"
}

test_the_tarball_does_all_three_jobs() {
    make_repository
    run 0 make -C repository dist BUILD=out
    tar -xzf repository/out/trainkit-*.tar.gz
    echo changed >>repository/LICENSE
    run 2 make -C repository dist
    has err "commit your changes"
    install_from trainkit-*
    vendors_the_header
    fine_tunes_a_chat_model
    times_a_kernel
}

test_a_clone_of_a_git_url_does_all_three_jobs() {
    make_repository
    run 0 git clone "file://$PWD/repository" clone
    install_from clone
    vendors_the_header
    fine_tunes_a_chat_model
    times_a_kernel
}

# CMake's target is the header. The programs come from `make install` in the folder that it has fetched.
test_what_cmake_fetches_as_the_manual_says_does_all_three_jobs() {
    make_repository
    # shellcheck disable=SC2016 # Markdown's fences
    sed -n '/^```cmake$/,/^```$/p' "$root/docs/vendoring.md" | grep -v '^```' >CMakeLists.txt
    { echo '#define TRAINKIT_IMPLEMENTATION' && readme_sample; } >main.c
    run 0 cmake -B out.d -DTRAINKIT_URL="file://$PWD/repository"
    run 0 cmake --build out.d
    install_from out.d/_deps/trainkit-src
    learns_with_its_own_block out.d/main
    fine_tunes_a_chat_model
    times_a_kernel
}

# ---- Other C libraries and processors ----

# cross COMPILER RUNNER...: the frozen sample program, from a copy of the header.
cross() {
    cp "$root/trainkit.h" "$root/tests/api/release_1.c" .
    run 0 "$1" -std=c11 -Wall -Wextra -pedantic -Werror -static release_1.c -lm -pthread
    shift
    works "$@" ./a.out
}

test_the_copied_header_works_against_musl() {
    cross musl-gcc
}

test_the_copied_header_works_on_aarch64() {
    cross aarch64-linux-gnu-gcc qemu-aarch64
}
