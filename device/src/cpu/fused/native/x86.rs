//! Encodes the few AVX2 instructions that a native loop is made of.
//!
//! The loop is a System V function of a table of pointers, in `rdi`, and a count, in `rsi`. It keeps
//! its index in `rcx`, and the pointer that it last fetched in `rax`.

/// The number of a `ymm` register.
pub type Register = u8;
pub const REGISTERS: Register = 16;
/// Float32s in a register.
pub const LANES: usize = 8;

const AHEAD_BYTES: u32 = 1024;

/// A VEX instruction's opcode map, implied prefix and opcode.
#[derive(Clone, Copy)]
pub struct Opcode(u8, u8, u8);

pub const SQRT: Opcode = Opcode(1, 0, 0x51);
pub const AND: Opcode = Opcode(1, 0, 0x54);
pub const OR: Opcode = Opcode(1, 0, 0x56);
pub const XOR: Opcode = Opcode(1, 0, 0x57);
pub const ADD: Opcode = Opcode(1, 0, 0x58);
pub const MULTIPLY: Opcode = Opcode(1, 0, 0x59);
pub const INTEGER_TO_FLOAT: Opcode = Opcode(1, 0, 0x5b);
pub const SUBTRACT: Opcode = Opcode(1, 0, 0x5c);
pub const DIVIDE: Opcode = Opcode(1, 0, 0x5e);
const LOAD: Opcode = Opcode(1, 0, 0x10);
const STORE: Opcode = Opcode(1, 0, 0x11);
const COMPARE: Opcode = Opcode(1, 0, 0xc2);
const PACK_WORDS: Opcode = Opcode(1, 1, 0x67);
const PACK_DOUBLEWORDS: Opcode = Opcode(1, 1, 0x6b);
const SHIFT: Opcode = Opcode(1, 1, 0x72);
const EQUAL_INTEGERS: Opcode = Opcode(1, 1, 0x76);
const STORE_QUADWORD: Opcode = Opcode(1, 1, 0xd6);
const BROADCAST: Opcode = Opcode(2, 1, 0x18);
const WIDEN_BYTES: Opcode = Opcode(2, 1, 0x31);
const EXTRACT_HALF: Opcode = Opcode(3, 1, 0x19);
const BLEND: Opcode = Opcode(3, 1, 0x4a);

/// The immediates of a comparison. Only `NotEqual` holds of a NaN.
#[derive(Clone, Copy)]
pub enum Predicate {
    Equal = 0,
    Less = 1,
    LessOrEqual = 2,
    NotEqual = 4,
}

#[derive(Clone, Copy)]
enum Operand {
    Register(Register),
    /// At the pointer.
    First,
    /// At the index, among elements of 1 byte or of 4.
    Byte,
    Float,
}

#[derive(Default)]
pub struct Assembler {
    bytes: Vec<u8>,
    loop_start: usize,
}

impl Assembler {
    fn vex(&mut self, opcode: Opcode, is_wide: bool, [reg, extra]: [Register; 2], last: Operand) {
        let Opcode(map, prefix, opcode) = opcode;
        let (high, mode, index) = match last {
            Operand::Register(own) => (own >> 3, 0xc0 | own & 7, None),
            Operand::First => (0, 0, None),
            Operand::Byte => (0, 4, Some(0x08)),
            Operand::Float => (0, 4, Some(0x88)),
        };
        let first = !((reg >> 3) << 7 | high << 5) & 0xe0 | map;
        let second = (!extra & 15) << 3 | u8::from(is_wide) << 2 | prefix;
        self.bytes.extend([0xc4, first, second, opcode, mode | (reg & 7) << 3]);
        self.bytes.extend(index);
    }

    /// `mov rax, [rdi + 8 * entry]`
    fn fetch_pointer(&mut self, entry: usize) {
        self.bytes.extend([0x48, 0x8b, 0x87]);
        self.bytes.extend((8 * entry as u32).to_le_bytes());
    }

    pub fn unary(&mut self, opcode: Opcode, to: Register, a: Register) {
        self.binary(opcode, to, [0, a]);
    }

    pub fn binary(&mut self, opcode: Opcode, to: Register, [a, b]: [Register; 2]) {
        self.vex(opcode, true, [to, a], Operand::Register(b));
    }

    pub fn compare(&mut self, predicate: Predicate, to: Register, operands: [Register; 2]) {
        self.binary(COMPARE, to, operands);
        self.bytes.push(predicate as u8);
    }

    /// Goes by the sign bits of the condition.
    pub fn select(&mut self, to: Register, [condition, then, otherwise]: [Register; 3]) {
        self.binary(BLEND, to, [otherwise, then]);
        self.bytes.push(condition << 4);
    }

    pub fn set_all_bits(&mut self, to: Register) {
        self.binary(EQUAL_INTEGERS, to, [to, to]);
    }

    pub fn shift_left(&mut self, to: Register, a: Register, bits: u8) {
        self.binary(SHIFT, 6, [to, a]);
        self.bytes.push(bits);
    }

    pub fn shift_right(&mut self, to: Register, a: Register, bits: u8) {
        self.binary(SHIFT, 2, [to, a]);
        self.bytes.push(bits);
    }

    pub fn load_floats(&mut self, to: Register, entry: usize, is_uniform: bool) {
        self.fetch_pointer(entry);
        let (opcode, from) =
            if is_uniform { (BROADCAST, Operand::First) } else { (LOAD, Operand::Float) };
        self.vex(opcode, true, [to, 0], from);
    }

    /// `prefetcht0`, some way past the floats that were just loaded.
    pub fn fetch_ahead(&mut self) {
        self.bytes.extend([0x0f, 0x18, 0x8c, 0x88]);
        self.bytes.extend(AHEAD_BYTES.to_le_bytes());
    }

    pub fn store_floats(&mut self, entry: usize, from: Register) {
        self.fetch_pointer(entry);
        self.vex(STORE, true, [from, 0], Operand::Float);
    }

    /// Each goes to the sign bit of its lane.
    pub fn load_bools(&mut self, to: Register, entry: usize) {
        self.fetch_pointer(entry);
        self.vex(WIDEN_BYTES, true, [to, 0], Operand::Byte);
        self.shift_left(to, to, 31);
    }

    pub fn store_bools(&mut self, entry: usize, from: Register, [low, high]: [Register; 2]) {
        self.shift_right(low, from, 31);
        self.binary(EXTRACT_HALF, low, [0, high]);
        self.bytes.push(1);
        self.vex(PACK_DOUBLEWORDS, false, [low, low], Operand::Register(high));
        self.vex(PACK_WORDS, false, [low, low], Operand::Register(low));
        self.fetch_pointer(entry);
        self.vex(STORE_QUADWORD, false, [low, 0], Operand::Byte);
    }

    /// `xor ecx, ecx`, and the label.
    pub fn begin_loop(&mut self) {
        self.bytes.extend([0x31, 0xc9]);
        self.loop_start = self.bytes.len();
    }

    /// `add rcx, LANES; cmp rcx, rsi; jb` to the label, and then `vzeroupper; ret`.
    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend([0x48, 0x83, 0xc1, LANES as u8, 0x48, 0x39, 0xf1, 0x0f, 0x82]);
        let back = self.bytes.len() + 4 - self.loop_start;
        self.bytes.extend((-(back as i32)).to_le_bytes());
        self.bytes.extend([0xc5, 0xf8, 0x77, 0xc3]);
        self.bytes
    }
}
