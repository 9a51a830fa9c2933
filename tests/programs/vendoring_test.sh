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
