// One register tile of NEON, as a template that `tiles.rs` fills in.
//
// Each row of the left operand has a register that holds its next four words. A vector of the right operand
// is multiplied by one lane of each, so no word is broadcast. The right operand is read in two halves,
// by `ldur`, which takes fewer of a narrow core's dispatch slots than `ldr`, `ldp` or `ld1`.
//
//   v0 and up     the rows of the left operand, and then half a row of the right
//   v31 and down  the sums, row by row
//   x1            the words that remain of the inner axis
//   x2, x3        the offset within each row of the left operand, and its step
//   x4, x5        the right operand, and its step
//   x6, x7, x17   the address to prefetch, its step, and the distance to the second address
//   x8 and up     the rows of the left operand

.arch_extension dotprod
.arch_extension i8mm
.arch_extension bf16
// In this mode `%(expression)` passes a number to a macro, which can then name a register by it.
.altmacro

.set RIGHT, {rows}
.set HALF, {vectors} / 2

.macro on_register op, kind, n, operands:vararg
    \op \kind\n, \operands
.endm

.macro clear n
    movi v\n\().4s, #0
.endm

.macro load_left kind, n, from
    ldr \kind\n, [x\from, x2]
.endm

.macro load_right n, vector
    ldur q\n, [x4, #16 * \vector]
.endm

.macro fill_with_128 n
    movi v\n\().16b, #128
.endm

.macro flip n, by
    eor v\n\().16b, v\n\().16b, v\by\().16b
.endm

// Moves the second int16 of each word to `high`, and leaves the first.
.macro split_shorts low, high
    shrn v\high\().4h, v\low\().4s, #16
    xtn v\low\().4h, v\low\().4s
.endm

.macro multiply_add sum, vector, row, part
    .if {word} == {f32}
        fmla v\sum\().4s, v\vector\().4s, v\row\().s[\part]
    .elseif {word} == {shorts}
        smlal v\sum\().4s, v\vector\().4h, v\row\().h[\part]
    .elseif {word} == {centered}
        sdot v\sum\().4s, v\vector\().16b, v\row\().4b[\part]
    .elseif {word} == {bytes}
        sudot v\sum\().4s, v\vector\().16b, v\row\().4b[\part]
    .else
        bfdot v\sum\().4s, v\vector\().8h, v\row\().2h[\part]
    .endif
.endm

// Multiplies the register `vector` by one lane of each row, and adds to column `J` of the sums.
.macro multiply_column vector, part
    .set I, 0
    .rept {rows}
        multiply_add %(31 - I * {vectors} - J), \vector, %(I), \part
        .set I, I + 1
    .endr
.endm

// Takes `count` steps along the inner axis, for which each row loads a register of this `kind`.
.macro take_steps count, kind
    .set I, 0
    .rept {rows}
        load_left \kind, %(I), %(8 + I)
        .set I, I + 1
    .endr
    .if {word} == {centered}
        fill_with_128 %(RIGHT)
        .set I, 0
        .rept {rows}
            flip %(I), %(RIGHT)
            .set I, I + 1
        .endr
    .endif
    .set LANE, 0
    .rept \count
        prfm pldl2keep, [x6]
        // A tile narrower than a panel shares its prefetches with its neighbour.
        .if {vectors} == 8
            prfm pldl2keep, [x6, x17]
        .endif
        add x6, x6, x7
        .set J, 0
        .rept {vectors}
            .if {word} == {shorts}
                load_right %(RIGHT), %(J)
                split_shorts %(RIGHT), %(RIGHT + 1)
                multiply_column %(RIGHT), %(2 * LANE)
                multiply_column %(RIGHT + 1), %(2 * LANE + 1)
            .else
                .if (J & (HALF - 1)) == 0
                    .set I, 0
                    .rept HALF
                        load_right %(RIGHT + I), %(J + I)
                        .set I, I + 1
                    .endr
                .endif
                multiply_column %(RIGHT + (J & (HALF - 1))), %(LANE)
            .endif
            .set J, J + 1
        .endr
        add x4, x4, x5
        .set LANE, LANE + 1
    .endr
.endm

// Loads or stores all the sums.
.macro transfer_sums op
    ldr x16, [x0, #{c}]
    ldr x2, [x0, #{c_stride}]
    .set I, 0
    .rept {rows}
        .set J, 0
        .rept {vectors}
            on_register \op, q, %(31 - I * {vectors} - J), [x16, #16 * J]
            .set J, J + 1
        .endr
        add x16, x16, x2, lsl #2
        .set I, I + 1
    .endr
.endm

    stp d8, d9, [sp, #-64]!
    stp d10, d11, [sp, #16]
    stp d12, d13, [sp, #32]
    stp d14, d15, [sp, #48]

    ldr x1, [x0, #{accumulate}]
    cbz x1, 2f
    transfer_sums ldr
    b 3f
2:
    .set I, 0
    .rept {rows} * {vectors}
        clear %(31 - I)
        .set I, I + 1
    .endr
3:
    ldr x16, [x0, #{a}]
    ldr x2, [x0, #{a_stride}]
    .set I, 0
    .rept {rows}
        on_register mov, x, %(8 + I), x16
        add x16, x16, x2, lsl #2
        .set I, I + 1
    .endr
    ldr x1, [x0, #{depth}]
    mov x2, #0
    ldr x3, [x0, #{a_step}]
    ldr x4, [x0, #{b}]
    ldr x5, [x0, #{b_stride}]
    lsl x3, x3, #2
    lsl x5, x5, #2
    // With nothing to prefetch the steps are 0, and the stack stands in: it is in the cache already.
    ldr x6, [x0, #{prefetch}]
    ldr x7, [x0, #{prefetch_stride}]
    ldr x17, [x0, #{prefetch_second}]
    cmp x6, #0
    csel x6, x0, x6, eq

    // Contiguous rows go four words at a time.
    cmp x3, #4
    ccmp x1, #4, #8, eq
    b.lt 5f
    sub x1, x1, #4
4:
    take_steps 4, q
    add x2, x2, #16
    subs x1, x1, #4
    b.ge 4b
    add x1, x1, #4
5:
    cmp x1, #0
    b.le 7f
6:
    take_steps 1, s
    add x2, x2, x3
    subs x1, x1, #1
    b.gt 6b
7:
    transfer_sums str

    ldp d14, d15, [sp, #48]
    ldp d12, d13, [sp, #32]
    ldp d10, d11, [sp, #16]
    ldp d8, d9, [sp], #64
    ret

// The next tile may be assembled from the same text, in the same file.
.noaltmacro
.irp name, on_register, clear, load_left, load_right, fill_with_128, flip, split_shorts, multiply_add, multiply_column, take_steps, transfer_sums
    .purgem \name
.endr
