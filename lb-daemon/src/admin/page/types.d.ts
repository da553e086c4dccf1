// The parts of the status document that the page reads. `openapi.json` describes the whole.

interface Backend {
  name: string;
  address: string | null;
  port: number | null;
  state: string;
  reason: string;
  state_seconds: number;
  flows: number;
  weight: number;
  effective_weight: number;
  backup: boolean;
  maxconn: number | null;
  vacant: boolean;
  overrides: string[];
  connections: number;
  bytes_in: number;
  bytes_out: number;
}

interface Service {
  name: string;
  vips: string[];
  port: string;
  protocol: string;
  forward: string;
  balance: string;
  up: number;
  min_backends: number;
  refused: number;
  denied: number;
  removed: string[];
  backends: Backend[];
}

interface Peer {
  address: string;
  state: string;
  reason: string;
}

interface Status {
  version: string;
  uptime_seconds: number;
  problems: string[];
  interfaces: { name: string; xdp: string; up: boolean; mtu: number }[];
  vips: { address: string; present: boolean; placement: string; reason: string }[];
  services: Service[];
  flow_table: { capacity: number; entries: number };
  drops: Record<string, number>;
  vrrp: { id: number; interface: string; state: string; reason: string; priority: number; clashes: string[] }[];
  bgp: (Peer & { bfd: string | null; announced: string[] })[];
  sync: Peer[];
  events: { time: number; level: string; message: string }[];
}

interface Access {
  may_change: boolean;
  takes_token: boolean;
}

/** One line of a list in the side column. */
interface Item {
  name: string;
  value: string;
  detail?: string;
  tone?: string;
}
