# The header as people vendor it: copied into a subfolder of their program, and built with no -I.

# symbols OBJECT: writes the file symbols, whose lines are a name, nm's letter for it, and its section.
symbols() {
    nm -f sysv "$objects/$1" >table 2>err || skip "needs the nm of GNU binutils or LLVM"
    awk -F '|' 'NF >= 7 { gsub(/ /, ""); print $1, $3, $7 }' table >symbols
}

exported() { awk '$2 ~ /^[A-TV-Z]$/ { print $1 }' symbols | sort; }
imported() { awk '$2 == "U" { print $1 }' symbols; }

test_three_copies_link_into_one_program_and_agree() {
    compile library.o library.c
    compile first.o private.c -DENTRY=first_private_loss
    compile second.o private.c -DENTRY=second_private_loss -DTRAINKIT_NO_IO
    compile main.o main.c
    # shellcheck disable=SC2086
    run 0 ${CC:-cc} "$objects/main.o" "$objects/library.o" "$objects/first.o" "$objects/second.o" -o program -lm -pthread
    run 0 ./program
    read -r loss _ <out
    same "$(cat out)" "$loss $loss $loss"
    holds "$loss > 0 && $loss < 1.5" # from ln 8
}

test_exactly_the_declared_api_is_exported() {
    compile library.o library.c
    symbols library.o
    exported >exports
    sed -n 's/^TK_API [^(]*[ *]\(tk_[a-z0-9_]*\)(.*/\1/p' "$root/trainkit.h" | sort -u >declared
    has declared tk_open
    same "$(diff exports declared)" ""
    compile first.o private.c -DENTRY=first_private_loss
    symbols first.o
    same "$(exported)" first_private_loss
}

test_the_library_has_no_writable_globals_and_never_prints_or_exits() {
    compile library.o library.c
    symbols library.o
    same "$(awk '$3 ~ /^(\.t?(data|bss)|\*COM\*)/ && $3 !~ /^\.data\.rel\.ro/' symbols)" ""
    imported >imports
    has imports pthread_create
    ending='exit|Exit|quick_exit|abort|assert_fail|raise'
    printing='v?[fd]?printf|f?puts|f?putc|putchar|perror|stdout|stderr'
    same "$(grep -E "^_*($ending|$printing)(_chk)?\$" imports)" ""
}

test_no_io_leaves_out_files() {
    compile no_io.o library.c -DTRAINKIT_NO_IO
    symbols no_io.o
    has symbols tk_adam
    same "$(exported | grep -E '^tk_(load|next|hf_)')" ""
    same "$(imported | grep -E '^(fopen|opendir|rename|mkdir|write|fsync)')" ""
}

needs_python() { command -v python3 >/dev/null || skip "install python3"; }

test_the_structs_of_the_ctypes_example_are_the_headers() {
    needs_python
    run 0 python3 -B "$root/tests/vendoring/ctypes_layout.py" "$root/examples/optimizer_ctypes.py"
    mv out layout.c
    has layout.c "sizeof(tk_context_desc)" "offsetof(tk_segment, role)" TK_ROLE_BIAS
    # shellcheck disable=SC2086
    run 0 ${CC:-cc} -std=c11 -I"$root" -fsyntax-only layout.c
}

# The library is linked by the command in the example's docstring, from the object that the other tests have compiled.
test_python_trains_through_a_shared_library_of_its_version() {
    needs_python
    example=$root/examples/optimizer_ctypes.py
    compile library.o library.c
    cp "$objects/library.o" .
    run 0 sh -c "${CC:-cc} $(sed -n 's/^    cc \(.*\) -x c trainkit.h /\1 library.o /p' "$example")"
    run 0 python3 -B "$example" ./libtrainkit.so
    same "$(tail -n 1 out)" "y = 2.00 x0 -3.00 x1 +0.50 x2 +1.00"

    sed 's/^VERSION = .*/VERSION = "0.1.0"/' "$example" >older.py
    run 1 python3 -B older.py ./libtrainkit.so
    has err "the structs here are those of 0.1.0"
}
