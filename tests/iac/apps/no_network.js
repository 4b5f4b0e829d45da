// Node.js loads this first. It refuses every connection and look-up, and writes down what was asked for.

const dns = require("node:dns");
const fs = require("node:fs");
const net = require("node:net");

function refuse(target) {
  fs.appendFileSync(process.env.TEST_REFUSED_ADDRESSES, `${JSON.stringify(target)}\n`);
  throw new Error("a synthesis may not use the network");
}

net.Socket.prototype.connect = refuse;
dns.lookup = refuse;
dns.promises.lookup = refuse;
