// Pushes one epoch into a live stream, following docs/protocol.md and docs/online-protocol.md.
//
//   npm install && FEEDLINE_KEY_FILE=key node writer.js HOST:PORT STREAM ROWS
//
// Row i is {id: i, obs: [i, i + 0.25, i + 0.5, i + 0.75]}. If the broker dies, it sends again what wasn't answered.

import crypto from "node:crypto";
import fs from "node:fs";
import { Decoder, Encoder } from "@msgpack/msgpack";
import { Dealer } from "zeromq";

const [address, stream, rowCount] = process.argv.slice(2);
const secret = Buffer.from(fs.readFileSync(process.env.FEEDLINE_KEY_FILE, "utf8").trim().split(/\s+/)[2], "hex");

// Ids take 60 bits, so they are BigInts. Other integers here fit 32 bits.
const encode = (value) => new Encoder({ useBigInt64: true }).encode(value);
const decode = (bytes) => new Decoder({ useBigInt64: true }).decode(bytes);
const randomId = () => (crypto.randomBytes(8).readBigUInt64LE() >> 4n) | 1n;
const u64 = (value) => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);
const derive = (label, ...parts) => crypto.createHmac("sha256", secret).update(`${label}\0`).update(Buffer.concat(parts)).digest();

class Restart extends Error {}

function z85(bytes) {
  const digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";
  const word = (at) => [4, 3, 2, 1, 0].map((power) => digits[Math.floor(bytes.readUInt32BE(at) / 85 ** power) % 85]);
  return [0, 4, 8, 12, 16, 20, 24, 28].flatMap(word).join("");
}

function publicKey(secretKey) {
  const pkcs8 = Buffer.concat([Buffer.from("302e020100300506032b656e04220420", "hex"), secretKey]);
  const key = crypto.createPublicKey(crypto.createPrivateKey({ key: pkcs8, format: "der", type: "pkcs8" }));
  return key.export({ format: "der", type: "spki" }).subarray(-32);
}

function connect(to, options) {
  const socket = new Dealer({ linger: 0, receiveTimeout: 3000, ...options });
  socket.connect(`tcp://${to}`);
  return socket;
}

async function receive(socket) {
  try {
    return (await socket.receive())[0];
  } catch (error) {
    throw error.code === "EAGAIN" ? new Restart("the broker doesn't answer, or has another key") : error;
  }
}

// A chunk of dense columns, without its stamp. Each column is [name, dtype, shape, typed array].
function chunk(columns) {
  const padded = (bytes) => Buffer.concat([bytes, Buffer.alloc(-bytes.length & 63)]);
  const buffers = columns.map(([, , , values]) => padded(Buffer.from(values.buffer)));
  let offset = 64;
  const places = columns.map(([, dtype, shape], at) => [[dtype, shape, (offset += buffers[at].length) - buffers[at].length]]);
  const layout = encode([["dict", columns.map(() => ["array"]), columns.map(([name]) => name)], columns[0][2][0], places]);
  return Buffer.concat([u64(offset), u64(layout.length), Buffer.alloc(40), ...buffers, layout]);
}

// A control session, which the channel lasts as long as.
function openSession() {
  const own = derive("curve peer");
  const keys = { curveSecretKey: z85(own), curvePublicKey: z85(publicKey(own)) };
  const socket = connect(address, { ...keys, curveServerKey: z85(publicKey(derive("curve broker"))) });
  const id = randomId();
  let sent = 0;
  const say = (...messages) => socket.send(encode([1, id, sent++, messages]));
  const heartbeat = setInterval(() => say(), 500);
  return {
    async store() {
      await say(["StoreHello"]);
      for (;;) {
        const [, , number, [message]] = decode(await receive(socket));
        if (number < 0) throw new Restart("the broker ended the session");
        if (message?.[0] === "Refused") throw new Error(message[2]);
        if (message) return message.slice(2);
      }
    },
    close() {
      clearInterval(heartbeat);
      socket.close();
    },
  };
}

function openChannel([port, holder, salt]) {
  const name = crypto.randomBytes(16).toString("hex");
  const ticket = { plainUsername: name, plainPassword: derive("ticket", u64(holder), Buffer.from(name)).toString("hex") };
  const socket = connect(address.replace(/\d+$/, port), ticket);
  const [callKey, answerKey] = ["call", "answer"].map((way) => derive(way, u64(holder), salt));
  let [sent, received] = [0, 0];

  async function send(letters) {
    const head = Buffer.concat([u64(0), salt, u64(sent++), Buffer.of(0)]);
    const nonce = crypto.randomBytes(12);
    const cipher = crypto.createCipheriv("aes-256-gcm", callKey, nonce).setAAD(head);
    await socket.send(Buffer.concat([head, nonce, cipher.update(encode([received, letters])), cipher.final(), cipher.getAuthTag()]));
  }

  async function letters() {
    const frame = await receive(socket);
    if (frame.readBigUInt64LE(24) !== BigInt(received++)) throw new Restart("a frame is missing");
    const cipher = crypto.createDecipheriv("aes-256-gcm", answerKey, frame.subarray(33, 45));
    cipher.setAAD(frame.subarray(0, 33)).setAuthTag(frame.subarray(-16));
    return decode(Buffer.concat([cipher.update(frame.subarray(45, -16)), cipher.final()]))[1];
  }

  return {
    async call(number, message, bytes = Buffer.alloc(0)) {
      await send([[number, message, bytes.length, bytes]]);
      for (;;) {
        for (const [, answer] of await letters()) {
          if (answer[0] === "Refused") throw new Error(answer[2]);
          if (answer[0] !== "Pending") return answer;
          if (answer[2]) throw new Error(answer[1]);
        }
      }
    },
    close: () => socket.close(),
  };
}

function* calls(rows) {
  for (let start = 0; start < rows; start += 1000) {
    const count = Math.min(1000, rows - start);
    const ids = BigInt64Array.from({ length: count }, (_, row) => BigInt(start + row));
    const obs = Float32Array.from({ length: 4 * count }, (_, at) => start + at / 4);
    yield [["Push"], chunk([["id", "int64", [count], ids], ["obs", "float32", [count, 4], obs]])];
  }
  yield [["Close"]];
}

const [client, toSend] = [randomId(), calls(Number(rowCount))];
let [known, number, next] = [0, 1, toSend.next()];
while (!next.done) {
  const session = openSession();
  let channel;
  try {
    channel = openChannel(await session.store());
    [, known] = await channel.call(0, ["OpenStream", client, stream, known, { writers: 1 }]);
    for (; !next.done; number++, next = toSend.next()) await channel.call(number, ...next.value);
  } catch (error) {
    if (!(error instanceof Restart)) throw error;
    console.error(`${error.message}; trying again`);
  } finally {
    channel?.close();
    session.close();
  }
}
