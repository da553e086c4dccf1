//! Memory in the kernel for tables of any size. A block is never changed: a new one is written,
//! one word is pointed at it, and the old one is freed once no packet can be reading it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use lb_common::heap::{EMPTY_LINES, LINES_A_SEGMENT, Line, MAX_SEGMENTS, WORDS_A_LINE};
use range_alloc::RangeAllocator;

use super::ids::QUARANTINE;
use crate::maps::{CountedMaps, MapWrite};

/// Dropping it frees its lines.
pub struct Block {
    lines: Range<u32>,
    dropped: mpsc::Sender<Range<u32>>,
}

impl Block {
    pub fn first_line(&self) -> u32 {
        self.lines.start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // The heap is gone only when the maps are.
        let _ = self.dropped.send(self.lines.clone());
    }
}

pub struct Heap {
    allocator: RangeAllocator<u32>,
    /// The segments that exist, and how many lines of each are in use.
    segments: BTreeMap<u32, u32>,
    dropped: (mpsc::Sender<Range<u32>>, mpsc::Receiver<Range<u32>>),
    quarantined: VecDeque<(Instant, Range<u32>)>,
}

/// A range of lines, cut where segments end.
fn pieces(lines: Range<u32>) -> impl Iterator<Item = (u32, Range<u32>)> {
    (lines.start / LINES_A_SEGMENT..lines.end.div_ceil(LINES_A_SEGMENT)).map(move |number| {
        let start = number * LINES_A_SEGMENT;
        (number, lines.start.max(start)..lines.end.min(start + LINES_A_SEGMENT))
    })
}

impl Heap {
    /// Segment 0 always exists.
    pub fn new() -> Self {
        Self {
            // The first lines stay zero, and read as an empty table of any kind.
            allocator: RangeAllocator::new(EMPTY_LINES..MAX_SEGMENTS * LINES_A_SEGMENT),
            segments: BTreeMap::from([(0, EMPTY_LINES)]),
            dropped: mpsc::channel(),
            quarantined: VecDeque::new(),
        }
    }

    pub fn store(&mut self, words: &[u16], maps: &mut CountedMaps) -> Result<Block> {
        let mut content: Vec<Line> =
            bytemuck::zeroed_vec(words.len().div_ceil(WORDS_A_LINE as usize));
        bytemuck::cast_slice_mut(&mut content)[..words.len()].copy_from_slice(words);
        let lines = self.allocator.allocate_range(content.len() as u32);
        let lines = lines.map_err(|_| anyhow!("the pools have no memory left"))?;
        let written = pieces(lines.clone()).try_for_each(|(number, piece)| {
            if let Entry::Vacant(used) = self.segments.entry(number) {
                maps.write(MapWrite::Segment { number, present: true })?;
                used.insert(0);
            }
            let part = &content[(piece.start - lines.start) as usize..][..piece.len()];
            maps.write(MapWrite::Lines { first: piece.start, lines: part })
        });
        written.inspect_err(|_| self.allocator.free_range(lines.clone()))?;
        for (number, piece) in pieces(lines.clone()) {
            self.segments.entry(number).and_modify(|used| *used += piece.len() as u32);
        }
        Ok(Block { lines, dropped: self.dropped.0.clone() })
    }

    pub fn clean_up(&mut self, maps: &mut CountedMaps, now: Instant) -> Result<()> {
        self.quarantined.extend(self.dropped.1.try_iter().map(|lines| (now + QUARANTINE, lines)));
        while let Some((_, lines)) = self.quarantined.pop_front_if(|(until, _)| *until <= now) {
            for (number, piece) in pieces(lines.clone()) {
                self.segments.entry(number).and_modify(|used| *used -= piece.len() as u32);
            }
            self.allocator.free_range(lines);
        }
        // One at a time, as the kernel makes each wait for the programs that are running.
        if let Some((&number, _)) = self.segments.iter().rfind(|&(_, &used)| used == 0) {
            maps.write(MapWrite::Segment { number, present: false })?;
            self.segments.remove(&number);
        }
        Ok(())
    }
}
