// One block of up to 6 rows by 16 columns for Arm's matrix instructions, as a template that `matrices.rs`
// fills in. A register of sums holds two rows of columns 0 and 2, or of columns 1 and 3.
//
//   v0 to v5      each pair of rows, at the first two words of a step and at the last two
//   v6, v7        the columns
//   v31 and down  the sums, eight for each pair of rows
//   x0 to x7      the parameters of `block`

.arch_extension i8mm
.arch_extension bf16
// In this mode `%(expression)` passes a number to a macro, which can then name a register by it.
.altmacro

.set PAIRS, ({rows} + 1) / 2

// Two `ldr` take fewer dispatch slots than one `ldp`.
.macro load_two first, second, from, offset
    ldr q\first, [\from, #\offset]
    ldr q\second, [\from, #\offset + 16]
.endm

.macro multiply_add sum, pair, cols
    .if {is_bytes}
        usmmla v\sum\().4s, v\pair\().16b, v\cols\().16b
    .else
        bfmmla v\sum\().4s, v\pair\().8h, v\cols\().8h
    .endif
.endm

// Each of these three acts on four columns of the rows at x8 and x9, whose sums are in `even` and `odd`.
.macro clear_sums even, odd
    movi v\even\().4s, #0
    movi v\odd\().4s, #0
.endm

.macro load_sums even, odd
    ldr q0, [x8, #16 * J]
    .if 2 * I + 1 < {rows}
        ldr q1, [x9, #16 * J]
    .endif
    uzp1 v\even\().4s, v0.4s, v1.4s
    uzp2 v\odd\().4s, v0.4s, v1.4s
.endm

.macro store_sums even, odd
    zip1 v0.4s, v\even\().4s, v\odd\().4s
    str q0, [x8, #16 * J]
    .if 2 * I + 1 < {rows}
        zip2 v1.4s, v\even\().4s, v\odd\().4s
        str q1, [x9, #16 * J]
    .endif
.endm

.macro for_all_sums action
    mov x8, x3
    .set I, 0
    .rept PAIRS
        add x9, x8, x4, lsl #2
        .set J, 0
        .rept 4
            \action %(31 - 8 * I - 2 * J), %(30 - 8 * I - 2 * J)
            .set J, J + 1
        .endr
        add x8, x8, x4, lsl #3
        .set I, I + 1
    .endr
.endm

    stp d8, d9, [sp, #-64]!
    stp d10, d11, [sp, #16]
    stp d12, d13, [sp, #32]
    stp d14, d15, [sp, #48]
    cbz x5, 2f
    for_all_sums load_sums
    b 3f
2:
    for_all_sums clear_sums
3:
    .set I, 0
    .rept PAIRS
        load_two %(2 * I), %(2 * I + 1), x0, %(32 * I)
        .set I, I + 1
    .endr
    prfm pldl2keep, [x6]
    .set J, 0
    .rept 8
        load_two 6, 7, x1, %(32 * J)
        .set I, 0
        .rept PAIRS
            multiply_add %(31 - 8 * I - 2 * (J & 3)), %(2 * I + J / 4), 6
            multiply_add %(30 - 8 * I - 2 * (J & 3)), %(2 * I + J / 4), 7
            .set I, I + 1
        .endr
        .set J, J + 1
    .endr
    add x0, x0, #32 * PAIRS
    add x1, x1, #256
    add x6, x6, x7
    subs x2, x2, #1
    b.ne 3b

    for_all_sums store_sums
    ldp d14, d15, [sp, #48]
    ldp d12, d13, [sp, #32]
    ldp d10, d11, [sp, #16]
    ldp d8, d9, [sp], #64
    ret

// The next block may be assembled from the same text, in the same file.
.noaltmacro
.irp name, load_two, multiply_add, clear_sums, load_sums, store_sums, for_all_sums
    .purgem \name
.endr
