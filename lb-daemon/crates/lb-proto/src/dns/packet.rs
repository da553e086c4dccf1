//! Turns a query's bytes into an answer, or into a request to forward it.

use hickory_proto::op::{Edns, Header, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

use super::zone::{Found, TTL, Zone};

/// Fits an IPv6 packet on any link, so no answer is fragmented.
const MAX_UDP_ANSWER: u16 = 1232;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub enum Step {
    Ignore,
    Reply(Vec<u8>),
    Forward(Question),
}

/// A query with exactly one question.
pub struct Question {
    message: Message,
    /// As it arrived, so that options this server does not know reach the upstream.
    bytes: Vec<u8>,
    pub transport: Transport,
}

/// What an upstream's message is worth.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Unrelated,
    /// Another upstream may do better.
    Failed(ResponseCode),
    Truncated,
    Answer,
}

pub fn handle(zone: &Zone, bytes: &[u8], transport: Transport, may_forward: bool) -> Step {
    // Answering an answer would let two servers be set talking to each other for ever.
    let header = Header::from_bytes(bytes).ok().map(|header| header.metadata);
    let Some(header) = header.filter(|header| header.message_type == MessageType::Query) else {
        return Step::Ignore;
    };
    let refuse = |code| encode(&Message::error_msg(header.id, header.op_code, code));
    if header.op_code != OpCode::Query {
        return Step::Reply(refuse(ResponseCode::NotImp));
    }
    let Some(message) = Message::from_vec(bytes).ok().filter(|query| query.queries.len() == 1)
    else {
        return Step::Reply(refuse(ResponseCode::FormErr));
    };
    let question = Question { message, bytes: bytes.into(), transport };
    match question.answer(zone, may_forward) {
        Some(mut reply) => {
            reply.metadata.recursion_available = may_forward;
            Step::Reply(question.fit(&reply))
        }
        None => Step::Forward(question),
    }
}

fn encode(message: &Message) -> Vec<u8> {
    message.to_vec().unwrap_or_default()
}

impl Question {
    fn answer(&self, zone: &Zone, may_forward: bool) -> Option<Message> {
        let query = &self.message.queries[0];
        if self.message.version() != 0 {
            return Some(self.reply(ResponseCode::BADVERS));
        }
        if !matches!(query.query_class, DNSClass::IN | DNSClass::ANY)
            || matches!(query.query_type, RecordType::AXFR | RecordType::IXFR)
        {
            return Some(self.reply(ResponseCode::Refused));
        }
        // A resolver that was delegated here asks for no recursion, and must not be sent back.
        let recursive = self.message.metadata.recursion_desired;
        let (code, records) = match zone.find(&query.name, query.query_type) {
            Found::Records(records) => (ResponseCode::NoError, records),
            _ if may_forward && recursive => return None,
            Found::Branch => (ResponseCode::NoError, Vec::new()),
            Found::Missing => (ResponseCode::NXDomain, Vec::new()),
            Found::Elsewhere if may_forward => return None,
            Found::Elsewhere => return Some(self.reply(ResponseCode::Refused)),
        };
        let mut reply = self.reply(code);
        reply.metadata.authoritative = true;
        if records.is_empty() {
            reply.add_authority(zone.soa(&query.name));
        }
        let record = |data| Record::from_rdata(query.name.clone(), TTL, data);
        reply.add_answers(records.into_iter().map(record));
        Some(reply)
    }

    fn reply(&self, code: ResponseCode) -> Message {
        let mut reply = Message::response(self.message.metadata.id, OpCode::Query);
        reply.metadata = Metadata::response_from_request(&self.message.metadata);
        reply.metadata.response_code = code;
        reply.metadata.recursion_available = true;
        reply.queries = self.message.queries.clone();
        if let Some(theirs) = &self.message.edns {
            let mut ours = Edns::new();
            ours.set_max_payload(MAX_UDP_ANSWER).set_dnssec_ok(theirs.flags().dnssec_ok);
            reply.set_edns(ours);
        }
        reply
    }

    fn limit(&self) -> usize {
        match self.transport {
            Transport::Udp => self.message.max_payload().clamp(512, MAX_UDP_ANSWER).into(),
            Transport::Tcp => u16::MAX.into(),
        }
    }

    fn fit(&self, reply: &Message) -> Vec<u8> {
        let whole = reply.to_vec().ok().filter(|bytes| bytes.len() <= self.limit());
        whole.unwrap_or_else(|| encode(&reply.truncate()))
    }

    pub fn failure(&self) -> Vec<u8> {
        encode(&self.reply(ResponseCode::ServFail))
    }

    pub fn with_id(&self, id: u16) -> Vec<u8> {
        [&id.to_be_bytes(), &self.bytes[2..]].concat()
    }

    /// Reads only the header and the question: the rest is the client's to understand.
    pub fn judge(&self, id: u16, bytes: &[u8]) -> Verdict {
        let mut decoder = BinDecoder::new(bytes);
        let Ok(Header { metadata, counts }) = Header::read(&mut decoder) else {
            return Verdict::Unrelated;
        };
        if metadata.id != id || metadata.message_type != MessageType::Response {
            return Verdict::Unrelated;
        }
        let echoes = counts.queries == 1
            && Message::read_queries(&mut decoder, 1).is_ok_and(|one| one == self.message.queries);
        match metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain if !echoes => Verdict::Unrelated,
            // It tells the client to try again without EDNS.
            ResponseCode::FormErr if echoes => Verdict::Answer,
            ResponseCode::NoError | ResponseCode::NXDomain if metadata.truncation => {
                Verdict::Truncated
            }
            ResponseCode::NoError | ResponseCode::NXDomain => Verdict::Answer,
            code => Verdict::Failed(code),
        }
    }

    /// An upstream's answer, made fit for the client.
    pub fn relay(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        if bytes.len() > self.limit() || bytes.len() < 2 {
            return encode(&self.reply(ResponseCode::NoError).truncate());
        }
        bytes[..2].copy_from_slice(&self.bytes[..2]);
        bytes
    }
}
