//! Just enough HTTP/1.1 for the lab's own servers and clients.

use std::io::{self, BufRead, Read, Write};

pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub struct Message {
    pub first_line: String,
    pub wants_close: bool,
    pub body: Vec<u8>,
}

impl Message {
    /// The path of a request, or the status of a response.
    pub fn second_word(&self) -> &str {
        self.first_line.split(' ').nth(1).unwrap_or_default()
    }
}

pub fn read(stream: &mut impl BufRead) -> io::Result<Message> {
    let first_line = read_line(stream)?;
    let mut wants_close = first_line.ends_with("HTTP/1.0");
    let (mut length, mut chunked) = (0, false);
    loop {
        let header = read_line(stream)?.to_ascii_lowercase();
        match header.split_once(':').map(|(name, value)| (name, value.trim())) {
            Some(("content-length", value)) => length = value.parse().map_err(io::Error::other)?,
            Some(("connection", value)) => wants_close = value == "close",
            Some(("transfer-encoding", value)) => chunked = value == "chunked",
            Some(_) => {}
            None => break,
        }
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    while chunked {
        let size = u64::from_str_radix(&read_line(stream)?, 16).map_err(io::Error::other)?;
        stream.by_ref().take(size).read_to_end(&mut body)?;
        read_line(stream)?;
        chunked = size > 0;
    }
    Ok(Message { first_line, wants_close, body })
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    if stream.read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(line.trim_end().to_owned())
}

/// `head` is the first line and any headers but the length.
pub fn write(stream: &mut impl Write, head: &str, body: &[u8]) -> io::Result<()> {
    let head = format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    stream.flush()
}

/// Bytes with no short period, so that a misplaced segment shows.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length as u64).map(|i| (i.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}
