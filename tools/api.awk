# Lists what the headers promise, one thing a line, for comparison with tests/api/promised.txt:
#     awk -f tools/api.awk trainkit.h trainkit_cuda.cuh
# That is each macro, function and typedef, each enumerator with its number, and each field with its place.

function trimmed(text) {
    gsub(/[ \t]+/, " ", text)
    gsub(/^ | $/, "", text)
    return text
}

function show_enum(name, body, items, total, i, pair, number) {
    total = split(body, items, ",")
    for (i = 1; i <= total; i++) {
        if (split(items[i], pair, "=") > 1) number = pair[2]
        print "enum " name ": " trimmed(pair[1]) " = " number++
    }
}

# "int a, *b[2]" is two fields, and the commas of a function's parameters part none.
function show_struct(name, body, members, fields, total, parts, i, j, type, place) {
    total = split(body, members, ";")
    for (i = 1; i < total; i++) {
        parts = members[i] ~ /\(/ ? split(trimmed(members[i]), fields, ";") : split(trimmed(members[i]), fields, ", ")
        type = fields[1]
        sub(/[*]*[a-z0-9_]+(\[.*\])?$/, "", type)
        for (j = 1; j <= parts; j++) print "struct " name ": " place++ " " (j > 1 ? type : "") fields[j]
    }
}

function show(statement, name, body) {
    if (!index(statement, "{")) {
        sub(/^TK_API /, "", statement)
        print statement
        return
    }
    name = body = statement
    sub(/.*\} ?/, "", name)
    gsub(/^[^{]*\{|\}[^}]*$/, "", body)
    if (statement ~ /^(typedef )?enum/) show_enum(name, body)
    else show_struct(name, body)
}

/^#define TRAINKIT_(H|CUDA_CUH)$/ { public = 1; next }
/^#endif \/\* TRAINKIT_(H|CUDA_CUH) \*\/$/ { public = 0 }
!public { next }

{
    line = (in_comment ? "/*" : "") $0
    while ((start = index(line, "/*")) && (end = index(substr(line, start + 2), "*/")))
        line = substr(line, 1, start - 1) substr(line, start + end + 3)
    if ((in_comment = start > 0)) line = substr(line, 1, start - 1)
}

# These differ between builds or releases.
line ~ /^#define TK_(API|ZERO|VERSION|MAX_)/ { if (!named[$2]++) print "#define " $2; next }
line ~ /^#define/ { print trimmed(line) }
line ~ /^#/ { next }

{
    pending = trimmed(pending " " line)
    depth += gsub(/\{/, "{", line) - gsub(/\}/, "}", line)
    if (depth || pending !~ /;$/) next
    show(substr(pending, 1, length(pending) - 1))
    pending = ""
}
