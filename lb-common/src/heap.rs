//! Memory for tables of any size: port tables, pools and Maglev tables.
//!
//! A table is a run of lines, named by its first, and read as 16-bit words. The daemon adds
//! segments as it needs them.

use bytemuck::{Pod, Zeroable};

pub const WORDS_A_LINE: u32 = 32;
/// 4 MiB.
pub const LINES_A_SEGMENT: u32 = 1 << 16;
pub const MAX_SEGMENTS: u32 = 1024;
/// The words in a page of a port table.
pub const PORT_PAGE: u32 = 256;
/// These stay zero, so line 0 is an empty table of any kind.
pub const EMPTY_LINES: u32 = PORT_PAGE / WORDS_A_LINE;

/// One cache line.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Line(pub [u16; WORDS_A_LINE as usize]);

pub trait Heap {
    fn line(&self, number: u32) -> Option<&Line>;

    /// A word of the table that starts at line `table`.
    #[inline(always)]
    fn word(&self, table: u32, index: u32) -> u32 {
        let line = self.line(table.wrapping_add(index / WORDS_A_LINE));
        line.map_or(0, |line| self.word_in(line, index))
    }

    /// A word of a line. The programs replace this with a form that their verifier can follow.
    #[inline(always)]
    fn word_in(&self, line: &Line, index: u32) -> u32 {
        line.0[(index % WORDS_A_LINE) as usize].into()
    }
}

/// The id of the frontend that has `port`, in network byte order, or 0. A port table's first page
/// gives the page for a port's high byte, so a look-up costs the same for any number of ports.
#[inline(always)]
pub fn frontend_at(heap: &impl Heap, table: u32, port: u16) -> u32 {
    let [high, low] = port.to_ne_bytes().map(u32::from);
    match heap.word(table, high) {
        0 => 0,
        page => heap.word(table, page * PORT_PAGE + low),
    }
}
