//! An array that is two maps, end to end.
//!
//! A map cannot grow, and one that packets write cannot be copied while they do. So layout 2 keeps
//! the counters of layout 1 as they are, and puts the ids that it added in a second bank.

use std::io;

use anyhow::Result;
use bytemuck::Pod;

use crate::pins::Pins;
use crate::sys::{Map, MapShape};

pub struct Banked<V>([Map<u32, V>; 2]);

impl<V: Pod> Banked<V> {
    /// `bank` is the shape of each half.
    pub fn open(pins: &mut Pins, [low, high]: [&'static str; 2], bank: MapShape) -> Result<Self> {
        Ok(Self([pins.map(low, bank)?, pins.map(high, bank)?]))
    }

    fn locate(&self, index: u32) -> (&Map<u32, V>, u32) {
        let size = self.0[0].entries();
        (&self.0[usize::from(index >= size)], index % size)
    }

    pub fn set(&self, index: u32, value: &V) -> io::Result<()> {
        let (bank, index) = self.locate(index);
        bank.set(&index, value)
    }

    /// As [`Map::range`], within one bank.
    pub fn range(&self, first: u32, count: u32) -> io::Result<Vec<V>> {
        let (bank, first) = self.locate(first);
        bank.range(first, count)
    }
}
