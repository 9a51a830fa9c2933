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

test_the_tarball_builds_and_trains() {
    make_repository
    run 0 make -C repository dist BUILD=out
    tar -xzf repository/out/trainkit-*.tar.gz
    run 0 make -C trainkit-* BUILD=out CFLAGS=-O0 MPICC= out/train
    run 0 trainkit-*/out/train --training_dir "$work/text" --num_layers 1 --hidden_width 16 --max_steps 2 --metrics_file metrics
    same "$(field step)" "1 2"
    echo changed >>repository/LICENSE
    run 2 make -C repository dist
    has err "commit your changes"
}

test_cmake_fetches_it_from_a_git_url_as_the_manual_says() {
    make_repository
    # shellcheck disable=SC2016 # Markdown's fences
    sed -n '/^```cmake$/,/^```$/p' "$root/docs/vendoring.md" | grep -v '^```' >CMakeLists.txt
    cp "$root/tests/api/release_1.c" main.c
    run 0 cmake -B out.d -DTRAINKIT_URL="file://$PWD/repository"
    run 0 cmake --build out.d
    works out.d/main
}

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
