// All the time belongs to `lookUp`. Its objects have many shapes, so V8 reads them through a built-in that has no frame.
'use strict';

const shapes = Array.from({ length: 64 }, (_, index) => ({ [`key${index}`]: 0, price: index }));

function lookUp() {
  let total = 0;
  for (let index = 0; index < 1e6; index++) total += shapes[index & 63].price;
  return total;
}

function passOn() {
  return lookUp();
}

for (let round = 0; round < 2000; round++) passOn();
