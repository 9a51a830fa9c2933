# Reads cuobjdump's demangled disassembly for one architecture, `arch`, and applies the rules to each kernel.

function require(holds, problem) {
    if (!holds) print arch ": " problem
    failed += !holds
}

/^\t\tFunction : / {
    kernel = $0
    sub(/^\t\tFunction : (void )?/, "", kernel)
    sub(/\([^(]*$/, "", kernel)
    kernels[++count] = kernel
}
/ (LDL|STL)[. ]/ { local_accesses[kernel]++ }
/ LDG\.[^ ]*128/ { wide_loads[kernel]++ }
/ LDGSTS\.[^ ]*128/ { wide_copies[kernel]++ }
/ LDSM\./ { matrix_loads[kernel]++ }
/ HMMA\.16816\.F32/ { products[kernel]++ }
/ UTMALDG\./ { box_copies[kernel]++ }
/ HGMMA\./ { group_products[kernel]++ }
/ HGMMA\..*gsb0/ { batches[kernel]++ }

END {
    for (i = 1; i <= count; i++) {
        kernel = kernels[i]
        if (kernel == "tki_init_kernel" || kernel == "tki_empty_kernel") continue # no part of a step
        require(!local_accesses[kernel], kernel " spills or keeps an array in local memory: " \
            local_accesses[kernel] " LDL and STL")
        if (kernel ~ /tki_tensor_cores/) {
            on_tensor_cores++
            if (kernel ~ /tki_tensor_cores<[^,]*, 256,/) for_wide_heads++
            require(products[kernel], kernel " has no tensor-core product (HMMA)")
            require(matrix_loads[kernel], kernel " has no ldmatrix (LDSM)")
            require(wide_copies[kernel], kernel " has no 16-byte cp.async (LDGSTS)")
        } else if (kernel ~ /^tki_warpgroups_/) {
            if (arch != "sm_90a") continue # they are empty
            on_warpgroups++
            require(box_copies[kernel], kernel " has no tile copy (UTMALDG)")
            require(batches[kernel] && 4 * batches[kernel] <= group_products[kernel], \
                kernel " has no wgmma (HGMMA), or waits for each alone")
        } else if (kernel !~ /^tki_measure_finish_|^tki_route_|^tki_target_|^tki_progress_|^tki_indexed_copy_/) { # these read single numbers
            streaming++
            require(wide_loads[kernel], kernel " has no 128-bit load (LDG)")
        }
    }
    require(on_tensor_cores && streaming && (on_warpgroups || arch != "sm_90a"), \
        "the object lacks the backend's kernels for this architecture")
    require(for_wide_heads == 6, "heads of 256 need 6 kernels on tensor cores, which is three passes in two types, " \
        "but the object has " for_wide_heads + 0)
    if (!failed)
        print arch ": no spills in a step; " on_tensor_cores + on_warpgroups " kernels on tensor cores, " \
            streaming " with 128-bit loads"
    exit failed > 0
}
